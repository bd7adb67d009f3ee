"""Embeddings and pooling in the compiler, with their gradients."""

import math

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near, check_fused
from hypothesis import strategies as st
from support import each_dtype, exact, fence, fenced

import mps_ops

BHWC = 0, 2, 3, 1


@each_dtype
@pytest.mark.parametrize(("rows", "index_dtype"), [(150, torch.int64), (3, torch.int32)])
def test_an_embedding_and_its_gradient(rows, index_dtype, dtype):
    def embed(indices, weight):
        return F.embedding(indices, weight, padding_idx=-rows + 1) * 0.25

    indices = (torch.randint(rows, (3, 25)) % torch.tensor([[rows], [7], [2]])).to(
        "mps", index_dtype
    )
    check_fused(embed, indices, fenced(rows, 261, dtype=dtype), backward=2)


def test_an_index_out_of_range_gives_nan_and_no_gradient():
    weight = fenced(40, 5).requires_grad_()
    rows = mps_ops.fuse(F.embedding)(torch.tensor([-1, 39, 40, 2**40], device="mps"), weight)
    rows.backward(torch.ones_like(rows))
    assert rows.isnan().all(1).tolist() == [True, False, True, True]
    assert weight.grad.sum(1).tolist() == [0] * 39 + [5]


def test_an_embeddings_second_derivative():
    def penalty(embed, indices, weight):
        loss = embed(indices, weight.requires_grad_(), 2).sin().sum()
        (grad,) = torch.autograd.grad(loss, weight, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), weight)[0]

    indices, weight = torch.tensor([2, 11, 3, 11]), fenced(12, 5)
    actual = penalty(mps_ops.fuse(F.embedding), indices.to("mps"), weight)
    assert_near(actual, penalty(F.embedding, indices, exact(weight)))


POOLS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1),
    "average": lambda x: F.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True, count_include_pad=False),
}


@each_dtype
@pytest.mark.parametrize("pool", POOLS)
def test_pooling_in_bhwc(pool, dtype):
    x = fenced(2, 8, 9, 6, dtype=dtype, order=BHWC, margin=4)
    assert check_fused(POOLS[pool], x, backward=1)[0].kernel.endswith("bhwc4")
    assert mps_ops.fuse(POOLS[pool])(x).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.slow
@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.data(), st.sampled_from(["max", "avg"]), st.sampled_from([1, 2]), st.booleans()
)
def test_random_windows(data, kind, rank, ceil_mode):
    def draw(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(rank)]

    window, stride = draw(1, 4), draw(1, 3)
    padding = [min(own, size // 2) for own, size in zip(draw(0, 2), window, strict=True)]
    options = (
        {"dilation": draw(1, 2)}
        if kind == "max"
        else {"count_include_pad": data.draw(st.booleans())}
    )
    leading = data.draw(st.sampled_from([(3,), (2, 1), (2, 4), (1, 5)]))
    values = torch.randint(4, (*leading, *draw(7, 10))).float()  # with ties
    order = BHWC if values.dim() == 4 and data.draw(st.booleans()) else None
    function = getattr(F, f"{kind}_pool{rank}d")

    def pool(x):
        return function(x, window, stride, padding, ceil_mode=ceil_mode, **options)

    check_fused(pool, fence(values, order=order), backward=1)


def test_nan_and_infinity_in_a_window():
    values = torch.tensor([[[-math.inf, -math.inf, 1, math.nan, 3, math.inf]]])
    check_fused(lambda x: F.max_pool1d(x, 3, 1, 1), fence(values), backward=1)


def test_adaptive_windows_and_a_divisor():
    def pool(x):
        return F.adaptive_avg_pool2d(x, (2, 3)), F.avg_pool2d(x, 2, divisor_override=3)

    check_fused(pool, fenced(2, 3, 4, 9), launches=2, backward=3)


@pytest.mark.parametrize("pool", POOLS)
def test_without_our_kernels(pool, no_kernels):
    def step(fused, indices, table):
        out = fused(indices, table.requires_grad_())
        return out, *torch.autograd.grad(out.square().sum(), table)

    def function(indices, table):
        return POOLS[pool](F.embedding(indices, table, 3))

    indices, table = torch.randint(12, (2, 3, 7)), fenced(12, 6, dtype=torch.half)
    actual = step(mps_ops.fuse(function), indices.to("mps"), table)
    for own, other in zip(actual, step(function, indices, exact(table)), strict=True):
        assert own.dtype == table.dtype
        assert_near(own, other, 3)
