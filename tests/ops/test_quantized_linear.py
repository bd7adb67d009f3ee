import math
import random

import pytest
import torch
from quantized_support import (
    FORMATS,
    affine,
    arguments,
    check_input_grad,
    check_product,
    each_format,
    multiply,
    packed,
)
from support import assert_matches, each_dtype, exact, fence, fenced, reference_linear

import mps_ops
from mps_ops import functional as ops
from mps_ops.families.quantized import reference


def constant(rows, columns, code, scales, group_size):
    """Returns the operands of a 4-bit weight whose codes are all alike, with fenced statistics."""
    words = reference.pack(torch.full((rows, columns), code, dtype=torch.uint8), 4).to("mps")
    scales = torch.as_tensor(scales).expand(rows, columns // group_size)
    return words, fence(scales), fence(torch.zeros_like(scales))


@each_format
@pytest.mark.parametrize("rows", [1, 6, 37])
def test_each_format_in_each_kernel(format, rows):
    columns = 3 * format.row_multiple
    x = fenced(rows, columns, dtype=torch.half, margin=8)
    first, *others = check_product(x, packed(format, 35, columns))
    assert len(others) == (first.config.splits > 1)


@each_format
def test_each_formats_gradient(format):
    weights = packed(format, 43, format.row_multiple, scale=43**-0.5)
    (launch,) = check_input_grad(fenced(9, 43, dtype=torch.half), weights)
    assert launch.op == "quantized_input_grad"


@each_dtype
@pytest.mark.parametrize("rows", [1, 2, 3, 13, 70])
def test_the_epilogue_is_in_the_launch(rows, dtype):
    x, residual = fenced(rows, 192, dtype=dtype, margin=8), fenced(rows, 21, dtype=dtype)
    weights = packed(affine(dtype), 21, 192)
    assert len(check_product(x, weights, fenced(21, dtype=dtype), residual, "silu")) == 1


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(s, marks=pytest.mark.slow) for s in range(4, 40))]
)
def test_random_calls(seed):
    draw = random.Random(seed)
    format, dtype = draw.choice(FORMATS), draw.choice([torch.float32, torch.half, torch.bfloat16])
    batch = [draw.choice([1, 2, 3, 11]) for _ in range(draw.randrange(4))]
    n, k = draw.randrange(1, 70), format.row_multiple * draw.randrange(1, 6)
    order = draw.sample(range(len(batch) + 1), len(batch) + 1)
    layout = {"dtype": dtype, "margin": draw.choice([0, 1, 8]), "order": order}
    weights = packed(format, n, k, scale=max(n, k) ** -0.5)
    check_product(fenced(*batch, k, **layout), weights, fenced(n, dtype=dtype))
    check_input_grad(fenced(*batch, n, **layout), weights)


@pytest.mark.parametrize("outputs", [1, 3, 35])
def test_no_row_is_lost(outputs):
    scales = torch.arange(1.0, outputs + 1)[:, None]
    out = ops.quantized_linear(fence(torch.ones(1, 128)), *constant(outputs, 128, 1, scales, 64))
    assert torch.equal(out.cpu(), 128 * scales.T)


@pytest.mark.parametrize("columns", [32, 96])
def test_the_gradient_covers_every_column(columns):
    x = torch.zeros(1, columns, device="mps", requires_grad=True)
    out = ops.quantized_linear(x, *constant(1088, columns, 2, 0.5, 32), group_size=32)
    out.backward(torch.ones_like(out))
    assert torch.equal(x.grad.cpu(), torch.full((1, columns), 1088.0))


@pytest.mark.parametrize("rows", [1, 8, 40])
@pytest.mark.parametrize("columns", [96, 576])
def test_nothing_is_read_past_k(rows, columns):
    weight = constant(16, columns, 1, 1.0, 32)
    out = ops.quantized_linear(fence(torch.ones(rows, columns)), *weight, group_size=32)
    assert torch.equal(out.cpu(), torch.full((rows, 16), float(columns)))


@pytest.mark.parametrize("rows", [1, 8, 40])
def test_a_nan_scale_spoils_only_its_own_output(rows):
    weight, dense = packed(affine(group_size=32), 9, 96)
    weight.scales[0, 0] = dense[0, 0] = math.nan
    check_product(fenced(rows, 96, margin=8), (weight, dense))


@pytest.mark.parametrize("rows", [1, 8, 40])
def test_activations_are_not_narrowed_to_the_scales(rows):
    weight, dense = packed(affine(torch.half), 9, 128)
    x = fenced(rows, 128, scale=2.0**20, margin=8)  # past float16's range
    assert_matches(multiply(x, weight) / 2**20, exact(x) @ dense.T / 2**20)


def test_parts_of_any_layout_and_either_integer_type():
    weight, dense = packed(affine(), 40, 192)
    transposed = weight.with_parts(part.T.contiguous().T for part in weight.parts.values())
    shifted = torch.cat([weight.packed.new_zeros(1), weight.packed.flatten()])[1:].view(40, -1)
    unsigned = weight.packed.view(torch.uint32)
    for own in transposed, weight._replace(packed=shifted), weight._replace(packed=unsigned):
        check_product(fenced(1, 192, margin=8), (own, dense))
    check_input_grad(fenced(2, 40), (weight._replace(packed=unsigned), dense))


def test_a_deep_product_is_split():
    launches = check_input_grad(fenced(3, 2100), packed(affine(), 2100, 64, scale=2100**-0.5))
    assert len(launches) == 2
    assert len(check_product(fenced(20, 2112), packed(affine(), 5, 2112), fenced(5))) == 2


@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
def test_gradients_keep_neither_the_input_nor_a_dense_weight(activation):
    weight, dense = packed(affine(), 24, 64)
    leaves = [fenced(*shape).requires_grad_() for shape in ((2, 5, 64), (24,), (5, 24))]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        options = {"residual": leaves[2], "activation": activation}
        out = ops.quantized_linear(leaves[0], *weight[:3], leaves[1], **options)
    kept = {tuple(part.shape) for part in weight.parts.values()}
    assert {tuple(x.shape) for x in saved} == kept | (
        {(2, 5, 24)} if activation != "none" else set()
    )
    precise = [exact(leaf).requires_grad_() for leaf in leaves]
    expected = reference_linear(precise[0], dense, *precise[1:], activation)
    upstream = fenced(2, 5, 24)
    out.backward(upstream)
    expected.backward(exact(upstream))
    for leaf, twin in zip(leaves, precise, strict=True):
        assert_matches(leaf.grad, twin.grad)


def test_a_second_derivative():
    weight, dense = packed(affine(), 8, 64)
    x = fenced(3, 64).requires_grad_()
    twin = exact(x).requires_grad_()
    for input, out in (x, multiply(x, weight)), (twin, twin @ dense.T):
        (grad,) = torch.autograd.grad((out * out).sum() / 8, input, create_graph=True)
        (grad * grad).sum().backward()
    assert_matches(x.grad, twin.grad)


@pytest.mark.parametrize("wrap", [lambda f: f, mps_ops.fuse], ids=["eager", "fused"])
def test_scales_that_train_are_a_traced_fallback(wrap, fallbacks_allowed):
    weight, _ = packed(affine(), 8, 64)
    x, offsets = fenced(3, 64), weight.offsets.requires_grad_()
    with mps_ops.trace() as trace:
        wrap(ops.quantized_linear)(x, *weight[:2], offsets).sum().backward()
    assert any("packed weight" in fallback.reason for fallback in trace.fallbacks)
    assert_matches(offsets.grad, exact(x).sum().expand(8, 1))


def test_autocast_leaves_the_scales_alone():
    weight, dense = packed(affine(), 8, 64)
    x, bias = fenced(1, 64).requires_grad_(), fenced(8)
    with mps_ops.trace() as trace, torch.autocast("mps", torch.bfloat16):
        out = ops.quantized_linear(x, *weight[:3], bias)
    assert "_float_bfloat_" in trace.launches[0].kernel
    assert_matches(out, exact(x.bfloat16()) @ dense.T + exact(bias.bfloat16()))
    out.sum().backward()
    assert x.grad.dtype == torch.float32


@each_format
def test_the_cpu_runs_the_reference(format, monkeypatch):
    monkeypatch.setattr(reference, "SCRATCH_LIMIT", 5 * 8 * 256)  # so it goes in pieces
    weight, dense = packed(format, 12, 256)
    weight = weight.with_parts(part.cpu() for part in weight.parts.values())
    x, upstream = torch.randn(3, 256).double(), torch.randn(3, 12).double()
    torch.testing.assert_close(multiply(x, weight), x @ dense.T)
    grad = torch.ops.mps_ops._quantized_input_grad(*arguments(upstream, weight))
    torch.testing.assert_close(grad, upstream @ dense)


def test_without_our_kernels_stock_does_it(no_kernels):
    weight, dense = packed(affine(), 12, 64)
    x = fenced(3, 64).requires_grad_()
    with mps_ops.trace() as trace:
        out = multiply(x, weight)
        out.sum().backward()
    assert trace.fallbacks
    assert_matches(out, exact(x) @ dense.T)
    assert_matches(x.grad, dense.sum(0).expand(3, 64))


def test_empty_operands(fallbacks_allowed):
    for rows, outputs, inputs in (0, 4, 64), (3, 0, 64), (3, 4, 0):
        weight = ops.quantize(torch.ones(outputs, inputs, device="mps"))
        bias = torch.ones(outputs, device="mps")
        out = ops.quantized_linear(torch.ones(rows, inputs, device="mps"), *weight, bias)
        assert torch.equal(out.cpu(), torch.ones(rows, outputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 3}, "bits must be 4 or 8 in mode 'affine', not 3"),
        ({"group_size": 48}, "group_size must be 32, 64 or 128 .* not 48"),
        ({"group_size": 32}, r"scales to be torch.float32 of shape \(8, 4\), but .* \(8, 2\)"),
        ({"bits": 8}, r"\(8, 16\) in affine8 g64 needs scales"),
        ({"input": torch.ones(2, 64)}, r"\(2, 64\) cannot be .* weight of shape \(8, 128\)"),
        ({"input": torch.ones(2, 128).long()}, "int64"),
        ({"packed": torch.ones(8, 16)}, "int32 or uint32 matrix, but is torch.float32"),
        ({"offsets": torch.ones(8, 2).half()}, "offsets to be torch.float32 .* torch.float16"),
        ({"bias": torch.ones(7)}, r"bias of shape \(7,\)"),
        ({"activation": "swish"}, "swish"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_bad_calls(change, message, device):
    parts = dict(
        zip(("packed", "scales", "offsets"), ops.quantize(torch.ones(8, 128)), strict=True)
    )
    call = {"input": torch.ones(2, 128), **parts, **change}
    call = {name: x.to(device) if torch.is_tensor(x) else x for name, x in call.items()}
    with pytest.raises((RuntimeError, ValueError), match=message):
        ops.quantized_linear(**call)


def test_a_weight_on_another_device():
    with pytest.raises(RuntimeError, match="packed is on cpu and input is on mps"):
        ops.quantized_linear(fenced(1, 64), *ops.quantize(torch.ones(8, 64)))


def test_opcheck():
    weight, _ = packed(affine(), 8, 64)
    call = arguments(torch.randn(3, 64, device="mps", requires_grad=True), weight)
    checks = "test_schema", "test_faketensor", "test_aot_dispatch_dynamic"  # the rest lack mps
    torch.library.opcheck(torch.ops.mps_ops.quantized_linear.default, call, test_utils=checks)
    torch.library.opcheck(torch.ops.mps_ops.dequantize.default, weight[:3], test_utils=checks)
    torch.library.opcheck(torch.ops.mps_ops.quantize.default, (fenced(2, 64),), test_utils=checks)


def test_work_around_it_joins_its_launch():
    def mlp(x, gate, up, down):
        hidden = torch.nn.functional.silu(ops.quantized_linear(x, *gate))
        return x + ops.quantized_linear(hidden * ops.quantized_linear(x, *up), *down)

    weights, dense = zip(*(packed(affine(), 64, 64) for _ in range(3)), strict=True)
    x = fenced(5, 64, margin=8).requires_grad_()
    with mps_ops.trace() as forward:
        out = mps_ops.fuse(mlp)(x, *(weight[:3] for weight in weights))
    with mps_ops.trace() as backward:
        out.sum().backward()
    twin = exact(x).requires_grad_()
    expected = twin + torch.nn.functional.silu(twin @ dense[0].T) * (twin @ dense[1].T) @ dense[2].T
    expected.sum().backward()
    assert_matches(out, expected.detach())
    assert_matches(x.grad, twin.grad)
    assert [launch.op for launch in forward.launches] == ["quantized_linear"] * 3
    assert {launch.op for launch in backward.launches} <= {
        "quantized_linear",
        "quantized_input_grad",
    }


def test_an_epilogue_leaves_slots_for_the_weight():
    weight, dense = packed(FORMATS[4], 8, 256)
    x, bias, addends = fenced(1, 256), fenced(8), [fenced(8, scale=0.1) for _ in range(26)]
    fused = mps_ops.fuse(lambda call: sum(addends, torch.ops.mps_ops.quantized_linear(*call)))
    with mps_ops.trace() as trace:
        out = fused(arguments(x, weight, bias))
    assert trace.launches[0].bytes > 2 * weight.packed.nbytes  # so most addends are in it
    assert_matches(out, sum(map(exact, addends), exact(x) @ dense.T + exact(bias)))
