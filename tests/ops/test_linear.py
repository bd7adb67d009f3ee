"""The forward pass: shapes, strides and epilogues."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    ACTIVATIONS,
    assert_matches,
    check_linear,
    each_dtype,
    exact,
    fence,
    fenced,
    weights,
)

import mps_ops

linear = torch.ops.mps_ops.linear


@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_whole_epilogue_is_one_launch(activation, dtype):
    x = fenced(2, 19, 21, dtype=dtype, scale=3)
    operands = weights(35, 21, dtype=dtype), fenced(35, dtype=dtype), fenced(19, 35, dtype=dtype)
    (launch,) = check_linear(x, *operands, activation)
    assert launch.op == "linear"
    assert launch.flops == 2 * 38 * 21 * 35
    assert "simdgroup_multiply_accumulate" in launch.source


@each_dtype
@pytest.mark.parametrize("margin", [1, 8], ids=["unaligned", "aligned"])
@pytest.mark.parametrize(
    ("x_order", "w_order"), list(itertools.product([(0, 1), (1, 0)], repeat=2))
)
def test_either_orientation_is_read_in_place(x_order, w_order, margin, dtype):
    x = fenced(72, 40, dtype=dtype, margin=margin, order=x_order)
    w = weights(136, 40, dtype=dtype, margin=margin, order=w_order)
    (launch,) = check_linear(x, w)
    assert f"#define A_VECTORIZED {int(margin == 8)}" in launch.source
    assert f"#define B_VECTORIZED {int(margin == 8)}" in launch.source


@pytest.mark.parametrize("strides", [(1, 7), (30, 1), (20, 2), (0, 1), (1, 0), (0, 0)])
def test_weight_strides(strides):
    check_linear(fenced(3, 10), torch.randn(210).to("mps").as_strided((7, 10), strides))


@pytest.mark.parametrize("offset", range(1, 9))
@pytest.mark.parametrize("moved", range(3), ids=["input", "weight", "bias"])
def test_storage_offsets(moved, offset):
    operands = [torch.randn(shape).half().to("mps") / 2 for shape in ((24, 16), (24, 16), (24,))]
    operands[moved] = fence(operands[moved].cpu().flatten(), offset).view(operands[moved].shape)
    check_linear(*operands)


@pytest.mark.parametrize("shape", [(5, 1, 3), (3,)])
def test_bias_reaches_every_row(shape):
    bias = torch.arange(1.0, 41)
    out = linear(torch.zeros(shape, device="mps"), weights(40, 3), bias.to("mps"))
    assert torch.equal(out.cpu(), bias.expand(*shape[:-1], 40))


@pytest.mark.parametrize("name", ["bias", "residual"])
@pytest.mark.parametrize("shape", [(), (1,), (7,), (5, 1), (5, 7), (3, 1, 7), (3, 1, 1), (3, 5, 7)])
def test_addends_broadcast(name, shape):
    assert len(check_linear(fenced(3, 5, 4), weights(7, 4), **{name: fenced(*shape)})) == 1


@pytest.mark.parametrize("shape", [(5,), (6, 5), (2, 3, 5)])
def test_vector_weight(shape):
    check_linear(fenced(*shape), fenced(5), fenced(), fenced(*shape[:-1]))


@st.composite
def layouts(draw, shape):
    order = draw(st.permutations(range(len(shape))))
    tensor = fenced(*shape, scale=0.5, margin=draw(st.sampled_from([0, 1, 8])), order=order)
    if shape and shape[0] > 0 and draw(st.integers(0, 5)) == 0:
        tensor = tensor[:1].expand(shape)
    return tensor


@settings(max_examples=120)
@given(st.data())
def test_any_shape_and_layout(data):
    sizes = st.sampled_from([0, 1, 2, 3, 4, 8, 17, 33, 40])
    leading = data.draw(st.lists(st.integers(1, 4), max_size=4))
    k, n = data.draw(sizes), data.draw(sizes)
    broadcast = [data.draw(st.sampled_from([1, size])) for size in (*leading, n)]
    x, w, bias, residual = (data.draw(layouts(s)) for s in ((*leading, k), (n, k), (n,), broadcast))
    assert len(check_linear(x, w, bias, residual, "tanh")) == (n > 0)


@pytest.mark.parametrize("k", [33, 32767, 32769, 50257])
def test_the_last_tile_of_k_stays_within_the_operands(k, simulate):
    simulate(checked=k < 100)
    out = linear(fence(torch.ones(17, k)), fence(torch.ones(19, k)))
    assert torch.equal(out.cpu(), torch.full((17, 19), float(k)))


def test_a_very_wide_output(simulate):
    simulate(checked=False)
    x, w = (torch.randint(-8, 8, (rows, 2)).float() for rows in (1100, 33001))
    assert torch.equal(linear(x.to("mps"), w.to("mps")).cpu(), x @ w.t())


def test_sums_are_kept_in_float32():
    ones = torch.ones(20, 3000, dtype=torch.float16, device="mps")  # a half stops counting at 2048
    assert torch.equal(linear(ones, ones).cpu(), torch.full((20, 20), 3000, dtype=torch.float16))


def test_an_empty_reduction_gives_the_bias():
    bias = torch.arange(1.0, 7)
    out = linear(fenced(2, 0), fenced(6, 0), bias.to("mps"))
    assert torch.equal(out.cpu(), bias.expand(2, 6))


@pytest.mark.parametrize(("x", "w"), [((0, 8), (6, 8)), ((2, 0, 8), (6, 8)), ((3, 8), (0, 8))])
def test_an_empty_output_launches_nothing(x, w):
    assert check_linear(fenced(*x), fenced(*w)) == []


def test_the_same_call_gives_the_same_bits():
    x, w = fenced(40, 300), weights(50, 300)
    assert torch.equal(linear(x, w).cpu(), linear(x, w).cpu())


def test_lazy_negation_is_resolved():
    x, w = fenced(3, 4), weights(5, 4)
    assert_matches(linear(torch._neg_view(x), w), -exact(x) @ exact(w).t())


def activate(values, activation):
    """Through the GEMM's epilogue."""
    one = torch.ones(1, 1, dtype=values.dtype, device="mps")
    return linear(values.to("mps")[:, None], one, activation=activation)[:, 0]


@each_dtype
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_large_arguments_do_not_overflow(activation, dtype):
    large = torch.tensor([9, 11, 50, 300, 60000], dtype=dtype)
    values = torch.cat([large, -large]).requires_grad_()
    out = activate(values, activation)
    out.sum().backward()
    precise = exact(values).requires_grad_()
    expected = ACTIVATIONS[activation](precise)
    assert_matches(out, expected.detach())
    assert_matches(values.grad.to("mps"), torch.autograd.grad(expected.sum(), precise)[0])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_accurate_and_keep_nan(activation):
    values = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([math.nan, 1e30, -1e30])])
    expected = ACTIVATIONS[activation](values.double())
    actual = exact(activate(values, activation))
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=2e-7, equal_nan=True)


def test_relu_at_the_extremes():
    out = activate(torch.tensor([math.nan, -math.inf, math.inf, -2, 3]), "relu")
    assert str(out.tolist()) == "[nan, 0.0, inf, 0.0, 3.0]"


def test_a_nan_row_spoils_only_itself():
    x = torch.randn(70, 9)
    x[-1, 3] = math.nan  # the row that edge tiles read again
    check_linear(x.to("mps"), weights(5, 9), activation="relu")


def test_stock_and_our_launches_interleave():
    x, w = torch.randn(8, 8), torch.randn(8, 8) / 8
    results = []
    for op, value, weight in (linear, x.to("mps"), w.to("mps")), (F.linear, x.double(), w.double()):
        start = value
        for _ in range(200):
            value = op(op(torch.sin(value), weight), weight) @ weight + start
        results.append(value)
    assert_matches(*results)


def test_functional_takes_torchs_names_and_keyword_extras():
    x, w, b, r = fenced(3, 4), weights(5, 4), fenced(5), fenced(3, 5)
    expected = linear(x, w, b, r, "silu").cpu()
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode():
            out = mps_ops.functional.linear(
                input=x, weight=w, bias=b, residual=r, activation="silu"
            )
        assert torch.equal(out.cpu(), expected)
    with pytest.raises(TypeError):
        mps_ops.functional.linear(x, w, b, r)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64])
def test_the_cpu_gets_stock_pytorch(dtype):
    x, w, b = (torch.randn(shape).mul(3).to(dtype) for shape in ((2, 3, 4), (5, 4), (5,)))
    with mps_ops.trace() as trace:
        assert torch.equal(linear(x, w, b), F.linear(x, w, b))
    assert not trace.launches
    assert not trace.fallbacks
