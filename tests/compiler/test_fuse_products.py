"""Generated work as the epilogue of a GEMM or a convolution."""

import math

import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near, check_fused
from support import each_dtype, exact, fence, fenced, weights

import mps_ops
from mps_ops.tuning import tuner
from mps_ops.tuning.runner import Runner

BHWC = 0, 2, 3, 1


def gate(x, weight, up):
    return F.silu(F.linear(x, weight)) * up


def two_results(x, weight, bias, scale, residual):
    branch = F.linear(x, weight, bias) * scale
    return branch + residual, branch > 0.3


def conv_block(x, weight, mean, variance, scale, shift, residual, groups=1):
    convolved = F.conv2d(x, weight, padding=weight.shape[-1] // 2, groups=groups)
    return F.relu(F.batch_norm(convolved, mean, variance, scale, shift) + residual)


def conv_operands(channels, filters, taps, groups=1, order=BHWC):
    fan_in = channels // groups * taps * taps
    weight = fenced(
        filters, channels // groups, taps, taps, scale=fan_in**-0.5, order=order, margin=0
    )
    statistics = fenced(filters), fence(torch.rand(filters) + 0.5), fenced(filters), fenced(filters)
    x = fenced(2, channels, 7, 6, order=order, margin=0)
    return x, weight, *statistics, fenced(2, filters, 7, 6, order=order, margin=0)


def one_of_each_kind(configs):
    return {(type(each), each.splits > 1): each for each in reversed(configs)}.values()


@each_dtype
def test_swiglu(dtype):
    x, up = fenced(3, 11, 40, dtype=dtype), fenced(3, 11, 21, dtype=dtype)
    (launch,) = check_fused(gate, x, weights(21, 40, dtype=dtype), up, backward=4, roundings=2)
    assert launch.op == "linear"


@pytest.mark.parametrize("rows", [1, 5])
def test_every_kind_of_gemm_takes_a_program(rows):
    x, weight = fenced(rows, 1100), weights(19, 1100)
    for config in one_of_each_kind(mps_ops.registry.candidates("linear", x, weight)):
        with mps_ops.registry.override(config):
            launches = check_fused(
                two_results, x, weight, fenced(19), fenced(19), fenced(rows, 19), launches=None
            )
        assert {each.config for each in launches} == {config}


def test_whole_tiles_with_a_bias_in_pairs():
    operands = [fenced(*shape, margin=8) for shape in ((40,), (40,), (70, 40))]
    (launch,) = check_fused(two_results, fenced(70, 24), weights(40, 24), *operands)
    assert "pairs" in launch.kernel


@pytest.mark.parametrize("size", [37, 128])
def test_on_mpp(with_mpp, size):
    def function(x, weight, bias, residual):
        """It has no comparison, which in float16 would follow eager and not float64."""
        branch = F.linear(x, weight, bias) * bias
        return branch + residual, branch

    x, weight = fenced(size, 40, dtype=torch.half), weights(size, 40, dtype=torch.half)
    config = next(
        each
        for each in mps_ops.registry.candidates("linear", x, weight)
        if "mpp" in str(each).lower()
    )
    bias = fenced(size, dtype=torch.half)
    with mps_ops.registry.override(config):
        (launch,) = check_fused(function, x, weight, bias, fenced(size, size))
    assert launch.config == config


def test_a_gated_mlp_takes_three_launches():
    def mlp(x, first, second, third):
        return x + F.linear(F.silu(F.linear(x, first)) * F.linear(x, second), third)

    check_fused(mlp, fenced(33, 24), weights(40, 24), weights(40, 24), weights(24, 40), launches=3)


def test_through_a_view_and_into_a_norm():
    def function(x, weight, bias, shift):
        total = torch.addmm(bias, x.view(-1, 24), weight).view(2, 17, 8) + shift
        return F.layer_norm(total, (8,))

    operands = (
        fenced(2, 17, 24, margin=0),
        weights(8, 24).t(),
        fenced(8),
        fenced(2, 17, 8, margin=0),
    )
    check_fused(function, *operands, launches=2, backward=8)


def test_batched_matmul_of_slices():
    def scores(packed, mask):
        query, key = packed.chunk(2, -1)
        return (query @ key.mT * 0.25).masked_fill(mask, -9.0)

    check_fused(scores, fenced(2, 3, 19, 16), (torch.rand(19, 19) < 0.3).to("mps"), backward=6)


def test_nan_goes_through_a_fused_relu():
    x = fenced(4, 8)
    x[1] = math.nan
    check_fused(lambda x, weight: F.linear(x, weight).relu(), x, weights(5, 8))


def test_beta_zero_hides_nan():
    ones = [torch.ones(shape, device="mps") for shape in ((3, 4), (4, 5))]
    result = mps_ops.fuse(lambda *all: torch.addmm(*all, beta=0))(fenced(3, 5) * math.nan, *ones)
    assert (result == 4).all()


@pytest.mark.parametrize(
    ("taps", "groups", "order"), [(3, 1, BHWC), (1, 1, BHWC), (1, 1, None), (3, 12, BHWC)]
)
def test_convolution_with_batch_norm_and_relu(taps, groups, order):
    (launch,) = check_fused(conv_block, *conv_operands(12, 12, taps, groups, order), groups)
    assert launch.op == "conv2d"


def test_every_kind_of_convolution_takes_a_program():
    operands = conv_operands(128, 32, 3)
    configs = one_of_each_kind(mps_ops.registry.candidates("conv2d", *operands[:2], None, 1, 1))
    assert len(configs) == 3  # whole, split and Winograd
    for config in configs:
        with mps_ops.registry.override(config):
            launches = check_fused(
                conv_block, *operands, launches=None, roundings=config.error_allowance
            )
        assert {each.config for each in launches} == {config}


@pytest.mark.parametrize(("taps", "groups", "order"), [(1, 1, None), (3, 1, BHWC), (3, 64, BHWC)])
@pytest.mark.slow
def test_a_transposed_convolution_with_a_wider_result(taps, groups, order):
    def function(x, weight, bias, shift):
        return F.conv_transpose2d(x, weight, bias, padding=taps // 2, groups=groups).tanh() + shift

    options = {"dtype": torch.half, "order": order, "margin": 0}
    weight = fenced(
        64, 64 // groups, taps, taps, scale=(64 // groups * taps * taps) ** -0.5, **options
    )
    operands = (
        fenced(1, 64, 5, 4, **options),
        weight,
        fenced(64, dtype=torch.half, margin=8),
        fenced(64, 5, 1),
    )
    for config in one_of_each_kind(
        mps_ops.registry.candidates("conv_transpose2d", *operands[:3], 1, taps // 2, 0, groups)
    ):
        with mps_ops.registry.override(config):
            result = mps_ops.fuse(function)(*operands)
        assert result.dtype == torch.float32
        assert_near(result.half(), function(*map(exact, operands)), config.error_allowance)


@pytest.mark.parametrize("taps", [1, 3])
def test_a_weights_gradient_under_autocast(taps):
    x, weight = fenced(2, 8, 4, 4, order=BHWC, margin=0), fenced(8, 8, taps, taps).requires_grad_()
    with torch.autocast("mps", torch.bfloat16):
        actual, expected = (
            torch.autograd.grad(each(x, weight).sum(), weight)
            for each in (mps_ops.fuse(F.conv2d), F.conv2d)
        )
    torch.testing.assert_close(actual, expected, rtol=2**-6, atol=2**-6)


@pytest.mark.slow
def test_convolutions_backward():
    def function(x, weight, bias, other):
        hidden = F.silu(F.conv2d(x, weight, bias, stride=2, padding=1))
        return F.conv_transpose2d(hidden, other, stride=2).tanh()

    operands = (
        fenced(2, 6, 7, 5),
        fenced(5, 6, 3, 3, scale=0.1),
        fenced(5),
        fenced(5, 3, 2, 2, scale=0.3),
    )
    check_fused(function, *operands, launches=None, backward=24)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a[:, :, None] * b[None]).sum(1).relu(),
        lambda a, b: (a.unsqueeze(1) * b.t() * 2).mean(axis=-1),
    ],
)
def test_a_broadcast_product_goes_to_the_gemm(function):
    (launch,) = check_fused(function, fenced(40, 50), weights(30, 50).t(), backward=4)
    assert launch.kernel.startswith("gemm")
    assert launch.bytes < 4 * 40 * 50 * 30 / 10


def test_autocast():
    def function(x, weight, residual):
        return F.linear(x, weight).exp() + residual, F.linear(x, weight).tanh()

    operands = fenced(5, 8), weights(6, 8), fenced(5, 6)
    with torch.autocast("mps", torch.bfloat16):
        for actual, expected in zip(
            mps_ops.fuse(function)(*operands), function(*operands), strict=True
        ):
            torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-2)


def test_an_epilogue_stays_fused_where_the_product_is_left_to_stock(products_on_stock):
    model = torch.nn.Sequential(torch.nn.Linear(9, 7), torch.nn.GELU(), torch.nn.Tanh())
    x = fenced(6, 9)
    expected = model.double()(exact(x))
    with mps_ops.trace() as trace:
        assert_near(mps_ops.convert(model.float().to("mps"))(x), expected)
    assert [each.op for each in trace.fallbacks] == ["linear"]
    assert [each.op for each in trace.launches] == ["fuse"]


def test_tune_hears_of_a_fused_product(monkeypatch):
    heard = []
    monkeypatch.setattr(tuner, "tune_each", lambda problems: heard.extend(problems) or ())
    with mps_ops.tune():
        mps_ops.fuse(gate)(fenced(1, 8), weights(4, 8), fenced(1, 4))
    (problem,) = heard
    assert problem.epilogue.saves_a_launch
    workload = Runner(problem)
    assert workload.fault_in(workload.result_of(workload.candidates()[0])) is None
