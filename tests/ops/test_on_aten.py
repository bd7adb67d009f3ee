"""The path that an untuned Mac takes: layers leave their large products to stock."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from conv_support import BHWC, image, kernel
from fusion_support import assert_near
from model_support import each_way, on_mps
from support import DTYPES, exact, fenced, weights
from torch import nn

import mps_ops
from mps_ops.compiler.scheduling import schedule
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.problem import ConvPass
from mps_ops.ops.operator import fast_call
from mps_ops.runtime.planned_call import PlannedCall


def assert_is_its_own(result, *others):
    assert result._base is None
    assert result.storage_offset() == 0
    assert not any(torch._C._is_alias_of(result, other) for other in others)


def check_residual_step(stock, way, x, roundings=1):
    """The caller adds to the result in place, as many a residual block does."""
    model = on_mps(stock, way).to(x.dtype)
    precise = copy.deepcopy(stock).to(x.dtype).double()
    x = x.requires_grad_()
    twin = exact(x).requires_grad_()
    upstream = torch.randn(x.shape).to(x.dtype) * (x.shape[-1] / x.numel()) ** 0.5
    with mps_ops.trace() as trace:
        actual = model(x)
        actual += x
        actual.backward(upstream.to("mps"))
    expected = precise(twin) + twin
    expected.backward(upstream.double())
    assert_near(actual, expected, roundings)
    for got, wanted in zip([x, *model.parameters()], [twin, *precise.parameters()], strict=True):
        assert_near(got.grad, wanted.grad, roundings)
    assert all("has not been measured" in fallback.reason for fallback in trace.fallbacks)
    assert len(trace.fallbacks) == 3
    assert not any(launch.kernel.startswith(("gemm", "conv")) for launch in trace.launches)


@pytest.mark.parametrize("way", ["converted", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_large_linear_layer(way, unchecked, untuned_mac):
    stock = nn.Sequential(nn.ReLU(), nn.Linear(1024, 1024))
    check_residual_step(stock, way, fenced(2, 512, 1024, margin=0))


@pytest.mark.slow
@each_way
def test_a_large_convolution(way, untuned_mac):
    stock = nn.Sequential(nn.ReLU(), nn.Conv2d(128, 128, 3, padding=1))
    check_residual_step(stock, way, fenced(2, 128, 64, 64, margin=0))


@pytest.mark.parametrize(
    ("build", "shape", "dtype"),
    [
        (lambda: nn.Linear(8, 8), (2, 3, 8), torch.bfloat16),
        (lambda: nn.Sequential(nn.ReLU(), nn.Linear(8, 8)), (2, 3, 8), torch.bfloat16),
        (lambda: nn.Sequential(nn.ReLU(), nn.Conv1d(8, 8, 3, padding=1)), (2, 8, 4), torch.float32),
        (lambda: nn.Conv2d(8, 8, 3, padding=1), (2, 8, 4, 4), torch.float32),
        (lambda: nn.ConvTranspose2d(8, 8, 3, padding=1), (2, 8, 4, 4), torch.float32),
    ],
    ids=["linear", "fused linear", "fused conv1d", "conv2d", "conv_transpose2d"],
)
def test_small_layers(build, shape, dtype, products_on_stock):
    check_residual_step(build(), "converted", fenced(*shape, dtype=dtype, margin=0), roundings=2)


@each_way
def test_a_weight_that_is_stored_transposed(way, products_on_stock):
    stock = nn.Sequential(nn.ReLU(), nn.Linear(8, 8))
    stock[1].weight.data = stock[1].weight.data.t()
    check_residual_step(stock, way, fenced(2, 3, 8, dtype=torch.bfloat16, margin=0), roundings=2)


def check_against_float64(stock, x, channels_last=False):
    model = mps_ops.convert(copy.deepcopy(stock).to("mps"), channels_last=channels_last)
    stock, twin = stock.double(), exact(x).contiguous().requires_grad_()
    with mps_ops.trace() as trace:
        actual, expected = model(x.requires_grad_()), stock(twin)
        assert_is_its_own(actual, x)
        seed = fenced(*actual.shape, dtype=x.dtype, scale=0.25)
        actual.mul_(2).backward(seed)
    expected.mul_(2).backward(exact(seed))
    assert len(trace.fallbacks) >= 3
    assert_near(actual, expected, roundings=2)
    for got, wanted in zip([x, *model.parameters()], [twin, *stock.parameters()], strict=True):
        assert_near(got.grad, wanted.grad, roundings=2)


def strided(draw, shape, dtype=torch.float32):
    order = draw.sample(range(len(shape)), len(shape))
    return fenced(*shape, dtype=dtype, margin=draw.choice([0, 1]), order=order)


def test_random_linear_layers(no_kernels):
    draw = random.Random(0)
    for _ in range(60):
        shape = [draw.choice([1, 2, 5]) for _ in range(draw.randint(1, 4))]
        dtype = draw.choice(DTYPES)
        layer = nn.Linear(shape[-1], draw.choice([1, 7]), draw.random() < 0.5, dtype=dtype)
        if draw.random() < 0.5:
            layer.weight.data = layer.weight.data.t().contiguous().t()
        check_against_float64(layer, strided(draw, shape, dtype))


def test_random_convolutions(no_kernels):
    draw = random.Random(0)
    for _ in range(90):
        kind = draw.choice([nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d])
        axes, groups = 1 if kind is nn.Conv1d else 2, draw.choice([1, 2])
        channels, filters = (groups * draw.choice([1, 3]) for _ in range(2))
        taps, stride, padding, dilation, sizes = (
            [draw.randint(*bounds) for _ in range(axes)]
            for bounds in ((1, 3), (1, 3), (0, 2), (1, 2), (5, 8))
        )
        layer = kind(channels, filters, taps, stride, padding, groups=groups, dilation=dilation)
        x = strided(draw, [*draw.choice([[], [1], [2]]), channels, *sizes])
        check_against_float64(layer, x, channels_last=draw.random() < 0.5)


def conv_arguments(role, source, other, **settings):
    return ConvArgs(role, source, other, **settings)[1:]


def operator_calls():
    """Where stock would give a view, one tensor twice, or another layout."""
    x, w, line, taps = fenced(2, 3, 8), weights(8, 8), fenced(2, 8, 5), fenced(8, 8, 1)
    picture, filters = image(1, 8, 4, 4, layout=BHWC), kernel(8, 8, 3, 3)
    return [
        ("linear", x, w, fenced(8)),
        ("linear", x, fenced(8)),
        ("linear", fenced(8), fenced(8)),
        ("linear", fenced(2, 0, 8), w),
        ("_cautious_linear", x.transpose(0, 1), w, fenced(2, 8), fenced(3, 1, 8), "gelu"),
        ("_linear_for_training", x, w),
        ("matmul", x, w),
        ("matmul", w, x.mT),
        ("matmul", fenced(8), w),
        ("conv2d", picture[0], filters),
        ("conv_transpose2d", picture, filters),
        ("_conv_forward", *conv_arguments(ConvPass.FORWARD, line, taps)),
        ("_conv_forward", *conv_arguments(ConvPass.FORWARD, line, taps, extra_padding=[-1])),
        ("_conv_for_training", *conv_arguments(ConvPass.FORWARD, picture, filters)),
        ("_conv_weight_grad", *conv_arguments(ConvPass.WEIGHT_GRAD, line, line, result_sizes=[1])),
        ("layer_norm", x.transpose(0, 1), [8]),
        ("rms_norm", x.transpose(0, 1), [8]),
        ("group_norm", picture, 2),
    ]


def on(device, arguments):
    def moved(tensor):
        blank = torch.empty_strided(tensor.shape, tensor.stride(), device=device)
        return blank.copy_(tensor)

    return [moved(value) if torch.is_tensor(value) else value for value in arguments]


def listed(results):
    return results if isinstance(results, tuple) else (results,)


def test_an_operators_fallback_gives_what_its_kernel_would(no_kernels):
    """The fake kernel, which meta tensors reach, shares its layouts with the real one."""
    for name, *arguments in operator_calls():
        op = getattr(torch.ops.mps_ops, name).default
        with torch.no_grad(), mps_ops.trace() as trace:
            results = listed(fast_call(op)(*arguments))
        assert len(trace.fallbacks) == 1, name
        models, values = (listed(op(*on(device, arguments))) for device in ("meta", "cpu"))
        others = [value for value in arguments if torch.is_tensor(value)]
        for result, model, value in zip(results, models, values, strict=True):
            assert result.stride() == model.stride(), name
            assert_is_its_own(result, *others)
            assert_near(result, value)
            others.append(result)


def test_a_fallback_under_forward_mode_is_no_view(fallbacks_allowed):
    x, w = fenced(2, 3, 8), weights(8, 8)
    with torch.autograd.forward_ad.dual_level():
        assert_is_its_own(mps_ops.functional.linear(x, w, fenced(8)), x, w)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w, b: F.linear(x * 2, w, b), [(2, 3, 8), (8, 8), (8,)]),
        (lambda x, w: (x * 2) @ w, [(2, 1, 8), (8, 1)]),
        (lambda x, w: F.conv1d(x * 2, w), [(2, 8, 5), (8, 8, 1)]),
        (lambda x, w: F.conv2d(x * 2, w), [(8, 3, 3), (8, 8, 3, 3)]),
        (lambda x, w: F.conv2d(x * 2, w.permute(0, 3, 1, 2)), [(1, 8, 3, 3), (8, 3, 3, 8)]),
        (lambda x: x.clone(), [(3, 8)]),
    ],
)
def test_a_groups_fallback_gives_what_its_kernel_would(function, shapes, no_kernels):
    operands, checked = [fenced(*shape, scale=0.5) for shape in shapes], []

    def run_and_check(op, number, tensors, *numbers):
        results = op(number, tensors, *numbers)
        for result, node in zip(results, schedule._groups[number].results, strict=True):
            assert result.stride() == node.strides
            assert_is_its_own(result, *tensors)
        checked.append(number)
        return results

    def interpret(number, tensors, *numbers):
        call = PlannedCall(
            schedule.plan_schedule, number, list(tensors), *numbers, can_use=lambda kernel: False
        )
        call.interpret(tensors, *numbers, allocate=None, launch=None, call_aten=run_and_check)
        return run(number, tensors, *numbers)

    run = schedule.target.run
    with schedule.retargeted("mps", interpret), mps_ops.trace() as trace:
        actual = mps_ops.fuse(function)(*operands)
    assert len(checked) == len(trace.fallbacks) > 0
    assert_near(actual, function(*map(exact, operands)))
