"""The GEMV and the thin kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import check_linear, each_dtype, fence, fenced, weights

from mps_ops.families.gemm.configs import GemvConfig, ThinConfig
from mps_ops.runtime.integers import round_up

each_orientation = pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["NT", "NN"])


@each_dtype
@each_orientation
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(("m", "kind"), [(1, GemvConfig), (5, ThinConfig), (13, ThinConfig)])
def test_the_whole_epilogue_is_one_launch(m, kind, aligned, order, dtype):
    k, n, margin = (584, 72, 8) if aligned else (581, 67, 1)
    x, w = (
        fenced(m, k, dtype=dtype, margin=margin),
        weights(n, k, dtype=dtype, margin=margin, order=order),
    )
    (launch,) = check_linear(x, w, fenced(n, dtype=dtype), fenced(m, n, dtype=dtype), "silu")
    assert type(launch.config) is kind
    assert f"#define B_VECTORIZED {int(aligned)}" in launch.source


@pytest.mark.parametrize("m", [1, 4, 16])
def test_a_decode_batch_takes_the_path_of_its_rows(m):
    x, w = fenced(m, 64, margin=0), weights(24, 64, margin=0)
    assert check_linear(x[:, None], w) == check_linear(x, w)


def test_a_matrix_times_a_column_is_a_gemv():
    (launch,) = check_linear(fenced(70, 33), weights(1, 33), fenced(1), fenced(70, 1), "tanh")
    assert isinstance(launch.config, GemvConfig)


@each_orientation
@pytest.mark.parametrize("m", [1, 7])
def test_an_infinity_spoils_only_its_own_column(m, order):
    w = torch.randn(9, 67) / 8
    w[-1, -1] = torch.inf  # read again past the edge, and beside the zeros that pad k
    check_linear(fenced(m, 67), fence(w, order=order))


@settings(max_examples=60)
@given(st.data())
def test_any_size_and_layout(data):
    m, n, k = (data.draw(st.integers(1, most)) for most in (16, 70, 300))
    if margin := data.draw(st.sampled_from([0, 8])):
        n, k = (round_up(size, 8) for size in (n, k))
    x_order, w_order = (data.draw(st.permutations([0, 1])) for _ in range(2))
    x = fenced(m, k, dtype=torch.half, margin=margin or 1, order=x_order)
    w = weights(n, k, dtype=torch.half, margin=margin or 1, order=w_order)
    assert len(check_linear(x, w)) == 1
