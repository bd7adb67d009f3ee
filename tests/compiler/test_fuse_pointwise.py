"""Chains of pointwise work, and the views that they read through."""

import math

import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_near, check_fused, precise
from support import each_dtype, exact, fence, fenced, needs_simulator

import mps_ops
from benchmarks.fusion_cases import CASES

SPECIAL = [
    math.nan,
    math.inf,
    -math.inf,
    0.0,
    1.0,
    -1.0,
    1e-6,
    -1e-6,
    0.3,
    -0.6,
    2.5,
    -3.0,
    50,
    -50,
]
LARGE = [size * sign for size in (9, 11, 50, 300, 60000) for sign in (1, -1)]

MATHS = """abs neg square sign floor ceil trunc round frac sqrt rsqrt exp exp2 expm1 log log2 log10
    log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc sigmoid reciprocal"""
ACTIVATIONS = """relu relu6 silu gelu mish selu elu celu hardsigmoid hardswish hardtanh leaky_relu
    logsigmoid softplus softsign tanhshrink hardshrink softshrink"""
BINARY = """add sub mul div pow maximum minimum fmax fmin atan2 copysign hypot logaddexp fmod
    remainder floor_divide eq ne lt le gt ge logical_and logical_or logical_xor"""


def in_batches(names, size=12):
    names = names.split()
    return pytest.mark.parametrize(
        "names", [names[i : i + size] for i in range(0, len(names), size)], ids=lambda n: n[0]
    )


def swiglu(gate, up):
    return F.silu(gate) * up


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


@each_dtype
def test_a_chain_is_one_kernel_each_way(dtype):
    def chain(x, y, bias):
        """It jumps only on its inputs: in 16 bits, a later jump follows eager, not float64."""
        t = F.gelu(x * 1.5 + bias, approximate="tanh") - y.abs().sqrt()
        return torch.where(x > 0.25, t, torch.lerp(x.clamp(-2, 2), y, 0.3)) ** 2

    operands = fenced(7, 37, dtype=dtype), fenced(7, 37, dtype=dtype), fenced(7, 37, dtype=dtype)
    check_fused(chain, *operands, backward=1)


@in_batches(MATHS)
def test_maths_functions_at_special_values(names):
    x = fence(torch.tensor(SPECIAL))
    for name, actual in zip(
        names, mps_ops.fuse(lambda x: [getattr(torch, each)(x) for each in names])(x), strict=True
    ):
        expected = getattr(torch, name)(exact(x)).float()
        torch.testing.assert_close(
            actual.cpu(), expected, rtol=1e-6, atol=1e-37, equal_nan=True, msg=name
        )


def test_our_own_functions_are_accurate_everywhere():
    def functions(x):
        return torch.erf(x), torch.erfc(x), torch.expm1(x), torch.log1p(x.abs() - 0.9)

    sizes = torch.cat([torch.logspace(-30, 0, 500), torch.linspace(0, 9, 2000)])
    x = torch.cat([sizes, -sizes]).to("mps")
    expected = *functions(exact(x))[:3], torch.log1p((x.cpu().abs() - 0.9).double())
    for actual, wanted in zip(mps_ops.fuse(functions)(x), expected, strict=True):
        torch.testing.assert_close(exact(actual), wanted, rtol=1e-6, atol=0)


@in_batches(ACTIVATIONS, 9)
def test_activations_and_their_gradients(names):
    def each(*inputs):
        return [getattr(F, name)(x) for name, x in zip(names, inputs, strict=True)]

    values = torch.tensor([*LARGE, 0.0, 0.5, -0.5, 1, -1, 3, -3, 6, *torch.randn(19)])
    check_fused(each, *(fence(values) for _ in names), backward=2)
    results = mps_ops.fuse(each)(*(fence(torch.tensor([math.nan, 1.0])) for _ in names))
    assert all(result[0].isnan() for result in results)


@in_batches(BINARY, 13)
def test_binary_functions_at_special_values(names):
    x, y = fence(torch.tensor(SPECIAL))[:, None], fence(torch.tensor(SPECIAL))
    results = mps_ops.fuse(lambda x, y: [getattr(torch, each)(x, y) for each in names])(x, y)
    for name, actual in zip(names, results, strict=True):
        expected = getattr(torch, name)(x.cpu(), y.cpu())
        torch.testing.assert_close(
            actual.cpu(), expected, rtol=1e-5, atol=1e-37, equal_nan=True, msg=name
        )


@each_dtype
def test_tanh_gelu_does_not_overflow(dtype):
    x = fence(torch.tensor(LARGE).to(dtype)).requires_grad_()
    y = mps_ops.fuse(lambda x: F.gelu(x, approximate="tanh"))(x)
    y.backward(torch.ones_like(y))
    torch.testing.assert_close(y, x.detach().relu(), rtol=0, atol=1e-20)
    torch.testing.assert_close(x.grad, (x > 0).to(dtype), rtol=0, atol=1e-20)


def test_relu_keeps_nan():
    x = fence(torch.tensor([math.nan, -math.inf, math.inf, -2, 3]))
    assert_near(mps_ops.fuse(F.relu)(x), torch.tensor([math.nan, 0, math.inf, 0, 3]))


def test_type_promotion_masks_and_casts():
    def mixed(half, brain, count, mask, alone):
        return (
            half * alone,
            half + brain,
            count * half,
            count / 2,
            count + mask,
            (count > 1) & ~mask,
            half.masked_fill(mask, -math.inf),
            (brain * 4).to(torch.int32),
        )

    half, brain = fenced(3, 8, dtype=torch.half), fenced(3, 8, dtype=torch.bfloat16)
    count, mask = torch.randint(-5, 5, (3, 8)).to("mps"), (torch.rand(3, 8) < 0.5).to("mps")
    check_fused(mixed, half, brain, count, mask, fenced())


def test_a_cast_rounds_and_an_intermediate_does_not():
    x = fence(torch.tensor([1.0001, 300.0]))
    assert torch.equal(mps_ops.fuse(lambda x: x.half().float())(x), x.half().float())
    assert mps_ops.fuse(lambda x: x * x / 300)(x.half())[1] == 300


def test_integers_wrap_and_keep_all_their_bits():
    small, big = torch.tensor([200, 100], dtype=torch.uint8), torch.tensor([2**53 + 1, -3])
    check_fused(lambda a, b: ((a + a) * 0.5, b * 3 - 1), small.to("mps"), big.to("mps"))


VIEWS = {
    "permuted": lambda x, y: F.silu(x.permute(2, 0, 1)) * y.permute(2, 0, 1),
    "expanded": lambda x, y: x[:, :1].expand(-1, 6, -1) * y,
    "sliced": lambda x, y: x[:, 1:5, ::2] * y[1, 2:, 1::2],
    "geglu": lambda x, y: (x + y).chunk(2, -1)[0] * F.gelu((x + y).chunk(2, -1)[1]),
    "padded": lambda x, y: F.pad(x.exp(), (4, -4, 1, 0), value=2.0)[:, :6] + y,
    "rotary": lambda x, y: rotary(x, y.cos(), y.sin()),
    "pairs": lambda x, y: x + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * y,
    "merged": lambda x, y: x.transpose(0, 1).reshape(6, 16) * y.reshape(6, 16),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_cost_no_kernel(name):
    check_fused(VIEWS[name], fenced(2, 6, 8, margin=8), fenced(2, 6, 8, margin=8), backward=5)


def test_the_result_is_laid_out_as_eager_would():
    fused = mps_ops.fuse(swiglu)
    for order in (0, 2, 3, 1), (3, 2, 1, 0), (0, 1, 3, 2):
        x, y = fenced(2, 5, 7, 3, order=order), fenced(2, 5, 7, 3)
        check_fused(swiglu, x, y, fused=fused, backward=1)
        assert fused(x, y).stride() == swiglu(x, y).stride()


def test_empty_and_single_elements():
    for shape in (0, 4), (), (1, 1):
        check_fused(
            swiglu, fenced(*shape), fenced(*shape), launches=int(0 not in shape), backward=1
        )


@pytest.mark.parametrize("offset", range(1, 8))
def test_in_place_leaves_the_neighbours(offset):
    buffer = torch.randn(64).half()
    on_mps = buffer.to("mps")
    view = on_mps[offset : offset + 37 - offset % 4 // 3]
    with mps_ops.trace() as trace:
        assert mps_ops.fuse(lambda x: F.silu(x, inplace=True))(view) is view
    assert len(trace.launches) == 1
    assert view._version == 1
    expected = buffer.double()
    F.silu(expected[offset : offset + len(view)], inplace=True)
    assert_near(on_mps, expected)
    assert torch.equal(on_mps[:offset].cpu(), buffer[:offset])


def adam(weight, grad, mean, square, rate):
    mean.lerp_(grad, 0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    weight.addcdiv_(mean, square.sqrt().add_(1e-8), value=-rate)


def swap(x, y):
    old = x.clone()
    x.copy_(y.t())
    y.copy_(old.t() * 2)


def through_views(x, y):
    x[:, 1::2] *= 2
    x[0] = y[:, 1]
    doubled = y * 2
    doubled.t()[1:] += 1
    return x[1], doubled


@pytest.mark.parametrize(
    ("function", "shapes", "launches"),
    [
        (lambda *tensors: adam(*tensors, 0.01), [(4, 3, 2, 2)] * 4, 1),
        (lambda x, y: x.t().addcmul_(y, y), [(3, 5), (5, 3)], 1),
        (lambda x: x.add_(x.t().clone()), [(5, 5)], 2),
        (lambda x: x.sub_(x.mean(-1, keepdim=True)), [(5, 70)], 1),
        (swap, [(4, 4), (4, 4)], None),
        (through_views, [(4, 4), (4, 4)], None),
    ],
    ids=["adam", "transposed", "crossing", "row", "swap", "views"],
)
def test_in_place_updates(function, shapes, launches):
    tensors = [
        fence(torch.rand(shape), order=(0, 2, 3, 1) if len(shape) == 4 else None)
        for shape in shapes
    ]
    expected = list(map(precise, tensors))
    with mps_ops.trace() as trace:
        results = mps_ops.fuse(function)(*tensors)
    wanted = function(*expected)
    assert launches in (None, len(trace.launches))
    if isinstance(results, tuple):
        tensors, expected = [*tensors, *results], [*expected, *wanted]
    for actual, each in zip(tensors, expected, strict=True):
        assert_near(actual, each)


def test_in_place_under_autograd():
    def function(x):
        y = x * 3
        return mps_ops.fuse(lambda t: t.mul_(t).relu_())(y) + y

    x = fenced(5).requires_grad_()
    function(x).sum().backward()
    assert_near(x.grad, 36 * exact(x))
    with pytest.raises(RuntimeError, match="leaf"):
        mps_ops.fuse(lambda t: t.mul_(2))(x)


def test_an_update_of_overlapping_arguments_falls_back(fallbacks_allowed):
    x = torch.ones(4, device="mps")
    with mps_ops.trace() as trace:
        result = mps_ops.fuse(lambda a, b: a.add_(1) + b)(x, x.view(4))
    assert result.tolist() == [4] * 4
    assert "overlaps" in trace.fallbacks[0].reason


def test_more_buffers_than_metal_takes():
    launches = check_fused(lambda *all: sum(all), *(fenced(9) for _ in range(40)), launches=2)
    assert all(each.source.count("* buffer") <= 2 * 29 for each in launches)


def test_more_results_than_metal_takes():
    check_fused(lambda x: [x + i for i in range(40)], fenced(9), launches=2)


def test_a_chain_longer_than_the_stack():
    def chain(x):
        for _ in range(600):
            x = -x
        return x

    check_fused(chain, fenced(5), launches=None)


def test_swiglu_keeps_only_its_inputs():
    x, weight, up = (fenced(*shape).requires_grad_() for shape in ((5, 8), (6, 8), (5, 6)))
    for function, inputs in (
        (swiglu, (up, up * 2)),
        (lambda x, w, up: swiglu(F.linear(x, w), up), (x, weight, up)),
    ):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            mps_ops.fuse(function)(*inputs)
        assert set(map(id, saved)) == set(map(id, inputs))


def test_double_backward():
    def penalty(function, x, y):
        (slope,) = torch.autograd.grad(function(x, y).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, y))

    x, y = fenced(3, 5).requires_grad_(), fenced(5).requires_grad_()
    expected = penalty(swiglu, exact(x).requires_grad_(), exact(y).requires_grad_())
    for actual, wanted in zip(penalty(mps_ops.fuse(swiglu), x, y), expected, strict=True):
        assert_near(actual, wanted)


def test_gradients_do_not_share_memory():
    x, y = fenced(2, 3).requires_grad_(), fenced(6).requires_grad_()
    fused, seed = mps_ops.fuse(lambda x, y: x + y.view(2, 3)), torch.ones(2, 3, device="mps")
    for _ in range(2):
        fused(x, y).backward(seed)
    assert (x.grad.sum(), y.grad.sum(), seed.sum()) == (12, 12, 6)


@pytest.mark.parametrize(("start", "is_tiled"), [(0, True), (1, False)])
def test_a_plain_change_of_layout_is_a_tiled_transpose(start, is_tiled):
    x = fenced(3, 19, 5, 7, margin=0)
    fused = mps_ops.fuse(lambda x: x[start:].contiguous(memory_format=torch.channels_last))
    with mps_ops.trace() as trace:
        result = fused(x)
    assert [launch.kernel.startswith("transpose") for launch in trace.launches] == [is_tiled]
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(result.cpu(), x.cpu()[start:])


@pytest.mark.parametrize(
    ("length", "margin", "is_wide"), [(48, 8, True), (44, 8, False), (48, 4, False)]
)
def test_16_bit_operands_move_eight_at_a_time_where_all_are_aligned(length, margin, is_wide):
    x, scale = fenced(5, length, dtype=torch.bfloat16, margin=margin), fenced(length, margin=4)
    (launch,) = check_fused(lambda x, scale: (x * scale).bfloat16(), x, scale)
    assert ("v8" in launch.kernel) == is_wide


@needs_simulator
@pytest.mark.slow
@pytest.mark.parametrize("name", ["rotary", "GroupNorm + SiLU in NCHW"])
def test_a_large_loop_with_many_addresses_takes_32_at_a_time(name, simulate):
    simulate("M3")
    shapes = {"rotary": [(3, 7, 251, 128), (251, 128), (251, 128)]}.get(name)
    shapes = shapes or [(1, 96, 72, 99), (96,), (96,)]
    operands = (fenced(*shape, dtype=torch.half, margin=0) for shape in shapes)
    (launch,) = check_fused(CASES[name].function, *operands)
    assert "x32v8" in launch.kernel
