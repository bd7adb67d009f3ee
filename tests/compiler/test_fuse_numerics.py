"""Wherever a result jumps, it must be that of eager PyTorch on the CPU, in the same dtype."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import TOLERANCE, each_dtype, fence
from test_lowering import planned_and_evaluated
from torch.utils._pytree import tree_leaves

import mps_ops
from mps_ops.compiler.scheduling import schedule

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1, 0.3, -0.3, 0.7, 0.5, 3, 6, -7, 250, 6e4]
each_16_bit_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture
def without_kernels():
    """Groups are planned, and then evaluated by stock, so that no kernel is compiled."""
    with schedule.retargeted("mps", planned_and_evaluated):
        yield


@pytest.fixture
def optimised(simulate):
    """Only an optimising compiler fuses a multiply into an add."""
    simulate(checked=False)


def special_pairs(dtype):
    """Every pair of special values, and then random ones."""
    pairs = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2)
    values = torch.cat([pairs, torch.randn(256, 2) * 3]).to(dtype)
    return [column.reshape(8, 64).clone() for column in values.t()]


def both_ways(function, *tensors, trains=False):
    """Pairs of our value and eager's: the results, and then the gradients of a mixture of them."""

    def run(function, place):
        inputs = [place(tensor).requires_grad_(trains) for tensor in tensors]
        results = tree_leaves(function(*inputs))
        if trains:
            seeds = [(torch.arange(out.numel()) % 3 + 1).view(out.shape).to(out) for out in results]
            results += torch.autograd.grad(results, inputs, seeds, materialize_grads=True)
        return [result.detach().cpu() for result in results]

    def on_mps(tensor):
        return fence(tensor) if tensor.is_floating_point() else tensor.to("mps")

    return list(zip(run(mps_ops.fuse(function), on_mps), run(function, torch.clone), strict=True))


def assert_same(pairs, tolerance=0, label=""):
    for index, (actual, expected) in enumerate(pairs):
        message = f"{label} value {index}: {{}}".format
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, msg=message
        )


# Each is correctly rounded in float32, so a whole chain of them has eager's bits.
STEPS = """x + y; x - y; x * y; x / y; x + 0.3; 0.7 - x; x * 400; 0.1 * x; x / 7; 0.3 / x; -x
    x ** 2; x ** 3; x.abs(); x * torch.tensor(0.3); x + torch.tensor(0.3); x.clone().add_(y)
    x.t().contiguous().t(); x.roll(1, 0); torch.where(y > 0, x, 0.3); F.softsign(x)
    F.leaky_relu(x, 0.3); x.clamp(-0.3, 0.7); x + (y > 0).long() * 2049"""
JUMPS = """x == y; x < 0.3; x >= y; x.isinf(); x.isnan(); x.isfinite(); x.nan_to_num(); x.floor()
    x.ceil(); x.round(); x.frac(); x.sign(); x % 0.3; x % y; x.fmod(0.7); x // 0.3; x.bool()
    x.div(y, rounding_mode="trunc"); x.div(0.3, rounding_mode="trunc"); x.logical_and(y); x.float()
    x.to(x.dtype); x.half(); x.bfloat16(); x.nan_to_num().clamp(-99, 99).int(); x == x.amax(0)
    x.argmax(1); x.min(0)[1]; x - x.amax(1, keepdim=True); F.threshold(x, 0.3, 0.7)
    F.hardshrink(x, 0.3); x.norm(math.inf, 0) == x.abs()"""


def listed(expressions):
    return [text.strip() for text in expressions.replace("\n", ";").split(";")]


def function_of(expression):
    return eval(f"lambda x, y: {expression}")


def check_random_chain(seed, dtype):
    draw = random.Random(seed)
    jump = listed(JUMPS)[seed % len(listed(JUMPS))]
    expression = jump
    for step in draw.choices(listed(STEPS), k=3):
        expression = f"(lambda x: {expression})({step})"
    assert_same(both_ways(function_of(expression), *special_pairs(dtype)), label=expression)


@each_dtype
def test_random_chains_that_end_in_a_jump(dtype, without_kernels):
    for seed in range(2 * len(listed(JUMPS))):
        check_random_chain(seed, dtype)


@pytest.mark.slow
@each_dtype
def test_random_chains_in_kernels(dtype, optimised):
    for seed in range(100, 132, 3):
        check_random_chain(seed, dtype)


@each_dtype
def test_jumps_in_a_kernel(dtype, optimised):
    def function(x, y):
        big, share = x * 400, x / 7 + 1
        return (
            big.isinf(),
            big.nan_to_num(),
            share == share.amax(-1, keepdim=True),
            x % 0.3,
            (x * 0.7 + y).floor(),
            (y * 0.3).float() * 3 + x,
            (y / 3).to(dtype) - x,
        )

    assert_same(both_ways(function, *special_pairs(dtype)))


@each_16_bit_dtype
def test_gradients_jump_where_eagers_do(dtype, without_kernels):
    kinks = """x.clamp(-0.3, 0.7); x.clamp(min=y); F.relu(x); F.relu6(x); x.abs(); x.maximum(y)
        F.hardtanh(x, -0.3, 0.7); F.softshrink(x, 0.3); F.threshold(x, 0.3, 1); x.amax(0)
        x.max()"""
    x = (torch.arange(-256, 256) / 16).view(8, 64).to(dtype)
    for kink in listed(kinks):
        function = function_of(f"(lambda x: {kink})((x / 7 + 40) - 38)")
        pairs = both_ways(function, x, (x / 7 + 2).round(), trains=True)
        assert_same(pairs, TOLERANCE[dtype], kink)


def test_inference_does_not_round_for_a_gradient():
    x = fence(torch.tensor([300.0]).half())
    fused = mps_ops.fuse(lambda x: F.relu(x * x / 300))
    assert fused(x).item() == math.inf
    with torch.no_grad():
        assert fused(x).item() == 300


def test_a_product_is_rounded_before_a_jump():
    x, weight = torch.full((4, 8), 100.0).half(), torch.full((8, 8), 100.0).half()
    assert_same(both_ways(lambda x, weight: (x @ weight / 4).nan_to_num(), x, weight))


def test_a_stored_value_is_centred_on_its_own_mean():
    def function(x):
        scaled = x * 0.3
        return scaled, F.batch_norm(scaled, None, None, training=True)

    assert_same(both_ways(function, torch.full((256, 8), 1004.0).bfloat16()))


def test_a_cast_to_the_same_dtype_is_an_alias():
    def function(x):
        y = x * 2
        y.float().to(y.dtype).add_(1)
        return x.float(), x.half().to(torch.half), y

    x = fence(torch.ones(4))
    same, _, changed = mps_ops.fuse(function)(x)
    assert same is x
    assert changed.tolist() == [3] * 4


@each_dtype
def test_softmax_of_a_row_that_is_all_masked(dtype, optimised):
    def function(x, mask):
        scores = (x + mask) * 96**-0.5
        return scores.softmax(-1), scores.log_softmax(-1)

    x, mask = torch.randn(4, 40).to(dtype), torch.zeros(4, 40, dtype=dtype)
    mask[1] = mask[2, 5:] = torch.finfo(dtype).min
    pairs = both_ways(function, x, mask, trains=True)
    assert pairs[0][0][1].unique().numel() == 1
    assert_same(pairs, 2 * TOLERANCE[dtype])


def test_a_product_is_not_fused_into_the_next_call(optimised):
    def function(x, y, twin, constant):
        scaled, normal = x * 0.3, F.layer_norm(x, (37,), y[0], y[1])
        return (
            x * y - twin * y,
            -(x * y) + twin * y,
            F.silu(x) - F.silu(twin),
            scaled - scaled.amax(-1, keepdim=True),
            (constant * 0.3).var(-1),
            (normal == normal.amax(-1, keepdim=True)).sum(-1),
        )

    x, y = torch.randn(2, 5, 37) * 1e6
    assert_same(both_ways(function, x, y, x, torch.full((5, 37), 1e6 / 7)))


@pytest.mark.slow
def test_an_extreme_from_another_kernel_is_found_again(optimised):
    x = torch.randn(300, 8)
    pairs = both_ways(lambda x: (x * 1e30 * 0.3).logsumexp(0), x)
    pairs += both_ways(lambda x: (x * 0.3 + 0.7).amax(0), x, trains=True)
    assert_same(pairs)


def test_harmless_multiply_adds_stay():
    programs = []

    def recording(number, *values):
        programs.extend(group.body.program for group in schedule._schedules[number].groups)
        return planned_and_evaluated(number, *values)

    x, y = fence(torch.randn(4, 8)), fence(torch.randn(8))
    with schedule.retargeted("mps", recording):
        mps_ops.fuse(lambda x, y: F.gelu(F.layer_norm(x, (8,), y, y), approximate="tanh"))(x, y)
        mps_ops.fuse(lambda x, y: (x * y).sum(-1))(x, y)
        mps_ops.fuse(lambda x, y: x * y + -x * x)(x.half(), y.half())
        mps_ops.fuse(lambda x, y: x * y + x)(x, y)
    assert ["fma" in program.computed for program in programs] == [False, False, False, True]


def test_gradients_at_special_values(without_kernels):
    expressions = """x.clamp(0, 1); x.clamp_min(0.3); x.clamp(max=0.3); x.clamp(min=y); x.max()
        x.clamp(y, y.roll(3, 1)); x.clamp(max=y); F.hardsigmoid(x); F.threshold(x, 0.3, 1)
        x.div(y, rounding_mode="trunc"); x ** -2; x.norm(math.inf, 0); x.nan_to_num()
        x.fmax(y); x.fmin(y); x.clamp(y, y); x.clamp(1, 1)"""
    for expression in listed(expressions):
        pairs = both_ways(function_of(expression), *special_pairs(torch.float32), trains=True)
        assert_same(pairs, 1e-5, expression)


def test_zeros_have_eagers_sign():
    def function(x, y):
        return x // 5, x // y, x % y, F.relu6(x), x.xlogy(y), F.logsigmoid(x), x.trunc(), x.sign()

    for actual, expected in both_ways(function, *special_pairs(torch.float32)):
        is_zero = expected == 0
        assert torch.equal(actual[is_zero].view(torch.int32), expected[is_zero].view(torch.int32))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
def test_a_number_wraps_to_a_small_integer(dtype, without_kernels):
    x = torch.arange(-128, 384).to(dtype)
    expressions = "x == 300; x < 300; x > -1; x >= 70000; x + 300; (x * 300) < 9; x / 300; x < y"
    for expression in listed(f"{expressions}; x.maximum(y); x.clamp(min=y); x.logical_and(y)"):
        for wide in 300, 2**32:
            pairs = both_ways(function_of(expression), x, torch.tensor(wide))
            assert_same(pairs, label=expression)


def test_a_number_wraps_in_a_kernel():
    def function(wide, *tensors):
        return [(x == 300, x < 70000, x > -1, x < wide, x.clamp(min=2)) for x in tensors]

    tensors = (torch.arange(512).to(dtype) for dtype in (torch.uint8, torch.int8, torch.int16))
    assert_same(both_ways(function, torch.tensor(2**16 + 300), *tensors))


@pytest.mark.slow  # the first fallback takes seconds to import what foresees its result
@pytest.mark.parametrize(
    "expression",
    [
        "x.masked_fill(x > 0, 300)",
        "torch.where(x > 0, x, 300)",
        "torch.full_like(x, 300)",
        "x.add(x, alpha=300)",
        "F.pad(x, (1, 0), value=300)",
        "y.masked_fill(x > 0, -1e9)",
        "F.hardtanh(y, -1e9, 1e9)",
    ],
)
def test_a_number_that_eager_refuses_is_refused(expression, fallbacks_allowed):
    x = torch.ones(4, dtype=torch.uint8, device="mps")
    with pytest.raises(RuntimeError, match="overflow"):
        mps_ops.fuse(function_of(expression))(x, x.half())


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [{"min": -2}, {"max": 300}], ids=str)
def test_a_bound_out_of_range_is_left_to_this_release_of_torch(bounds, fallbacks_allowed):
    def outcome(function, device):
        try:
            return function(torch.arange(4, dtype=torch.uint8, device=device)).tolist()
        except RuntimeError as error:
            return str(error)

    def clamped(x):
        return x.clamp(**bounds)

    assert outcome(mps_ops.fuse(clamped), "mps") == outcome(clamped, "cpu")


def test_logit_with_bounds_that_have_crossed(without_kernels):
    pairs = both_ways(lambda x: x.logit(0.6), torch.tensor([0.1, 0.5, 0.9]), trains=True)
    assert_same(pairs, 1e-5)
