"""Reductions, with the pointwise work around them."""

import math

import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near, check_fused
from support import each_dtype, exact, fence, fenced

import mps_ops


def softmax(x):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def residual_layer_norm(x, residual, weight, bias):
    total = x + residual
    return F.layer_norm(total, total.shape[-1:], weight, bias), total


@pytest.mark.parametrize("length", [1, 2, 7, 16, 33, 512, 516, 1000, 8192, 8193, 20000])
def test_rows_of_any_length_share_one_kernel(length):
    def operands(n):
        return [fenced(*shape, margin=8) for shape in ((3, n), (3, n), (n,), (n,))]

    (launch,) = check_fused(residual_layer_norm, *operands(length))
    assert [launch.kernel] == [
        each.kernel for each in check_fused(residual_layer_norm, *operands(40))
    ]


def test_a_row_of_a_million(simulate):
    simulate(checked=False)
    x = fenced(1, 1_000_000)
    with mps_ops.trace() as trace:
        result = mps_ops.fuse(lambda x: x.softmax(-1))(x)
    assert len(trace.launches) == 1
    torch.testing.assert_close(exact(result), exact(x).softmax(-1), rtol=1e-5, atol=0)
    check_fused(lambda x: x.mean(), fenced(3, 400_000) + 1, launches=2)


@each_dtype
def test_norms_and_softmax_each_way(dtype):
    x, residual, weight, bias = (
        fenced(*shape, dtype=dtype) for shape in ((2, 9, 40), (2, 9, 40), (40,), (40,))
    )
    check_fused(residual_layer_norm, x, residual, weight, bias, backward=3)
    check_fused(lambda x: (x * 0.5).softmax(-1), x, backward=1)


def test_written_out_by_hand():
    check_fused(softmax, fenced(5, 37), backward=1)
    check_fused(rms_norm, fenced(5, 37), fenced(37), backward=3)


def test_several_statistics_of_several_axes():
    def statistics(x):
        axes = -1, -2
        return (
            x.sum(axes),
            x.amin(axes),
            x.amax(axes),
            *torch.var_mean(x, axes),
            x.std(axes, correction=0),
        )

    check_fused(statistics, fenced(3, 5, 7), backward=1)
    check_fused(statistics, fenced(3, 5, 7, order=(2, 0, 1)))


def test_max_gives_the_first_index_and_its_gradient():
    x = fence(torch.tensor([[1.0, 3, 3, 2], [0, math.nan, 5, math.nan]]))
    check_fused(lambda x: tuple(x.max(-1)), x, backward=1)


def test_nan_and_infinity_in_rows():
    rows = [[1, math.nan, 2], [1, math.inf, 2], [1, -math.inf, 2], [-math.inf] * 3, [1e30, 1e30, 0]]
    check_fused(
        lambda x: (x.softmax(-1), x.log_softmax(-1), x.amax(-1), x.amin(-1), x.logsumexp(-1)),
        fence(torch.tensor(rows)),
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_variance_does_not_cancel(axis):
    x = torch.randn(300, 9000)[: 300 if axis == 0 else 3, : 8 if axis == 0 else 9000] + 1e4
    actual = mps_ops.fuse(lambda x: x.var(axis))(fence(x, margin=8))
    torch.testing.assert_close(exact(actual), x.double().var(axis), rtol=1e-3, atol=0)


def test_half_sums_do_not_overflow_on_the_way():
    x = fence(torch.full((2, 4000), 200.0).half())
    assert mps_ops.fuse(lambda x: (x * x).mean(-1))(x).tolist() == [40000] * 2


@pytest.mark.parametrize("axes", [0, 1, (0, 2), (0, 1)])
def test_leading_axes(axes):
    check_fused(
        lambda x: x / x.exp().sum(axes, keepdim=True),
        fenced(19, 6, 8, margin=8),
        launches=None,
        backward=6,
    )


def test_sums_over_broadcast_axes_give_the_same_bits():
    x, bias = fenced(700, 12), fenced(12).requires_grad_()
    fused = mps_ops.fuse(lambda x, bias: F.gelu(x + bias))
    first, *others = (torch.autograd.grad(fused(x, bias), bias, x)[0] for _ in range(3))
    assert all(torch.equal(first, each) for each in others)
    check_fused(lambda x, bias: F.gelu(x + bias), x, bias, backward=3, roundings=4)


def test_a_norm_inside_a_rotation():
    def function(x, angle):
        first, second = F.rms_norm(x, (8,), eps=1e-6).chunk(2, -1)
        return torch.cat((second, first), -1) * angle

    check_fused(function, fenced(3, 8), fenced(8), backward=4)


def test_empty_rows():
    check_fused(lambda x: (x.sum(-1), x.mean(-1)), fenced(3, 0))


@pytest.mark.parametrize("order", [None, (0, 2, 3, 1)])
def test_batch_norm_in_training(order):
    stock, model = torch.nn.BatchNorm2d(5).double(), torch.nn.BatchNorm2d(5).to("mps")
    x, seed = fenced(3, 5, 4, 6, order=order).requires_grad_(), fenced(3, 5, 4, 6)
    precise = exact(x).requires_grad_()
    mps_ops.fuse(model)(x).backward(seed)
    stock(precise).backward(exact(seed))
    assert_near(x.grad, precise.grad)
    assert_near(model.weight.grad, stock.weight.grad)
    for name, value in model.state_dict().items():
        assert_near(value, stock.state_dict()[name])
