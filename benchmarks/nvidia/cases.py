"""Lists calls for each family of kernels: its reference shapes, or as many others as are drawn."""

import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mps_ops.families.attention import reference as attention
from mps_ops.families.attention import samples as attention_samples
from mps_ops.families.attention import shapes as attention_shapes
from mps_ops.families.attention.args import AttentionArgs
from mps_ops.families.attention.problem import Pass
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.problem import ConvPass, ConvShape
from mps_ops.families.conv.reference import convolve_exactly
from mps_ops.families.conv.self_test import unit_scale
from mps_ops.families.conv.shapes import REFERENCE_CONVS, parse_conv
from mps_ops.families.gemm.shapes import REFERENCE_SHAPES
from mps_ops.families.projections.problem import Norm, Operands, Product, Projections
from mps_ops.families.quantized import reference as quantized
from mps_ops.families.quantized.formats import Format, PackedWeight
from mps_ops.families.quantized.samples import sample_weight
from mps_ops.families.quantized.shapes import LLAMA_LAYERS

_DTYPES = torch.float16, torch.float32  # bfloat16 runs as float16 does
_MOST_FLOPS = 4e10  # of a drawn call
_FEW_ROWS = 16


class Call(NamedTuple):
    operator: str
    arguments: Sequence[Any]
    expected: Tensor  # its first result, in float64
    allowance: int = 1  # times the error of one rounding
    is_cold: bool = False  # whether a model would find its operands out of the cache


Case = partial[Call]


def label_of(case: Case) -> str:
    return " ".join(str(value).removeprefix("torch.") for value in case.args)


def _normal(*shape: int, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def gemm(batch: int, m: int, k: int, n: int, orientation: str, dtype: torch.dtype) -> Call:
    a = _normal(batch, m, k, dtype=dtype)
    b = _normal(batch, k, n, dtype=dtype, scale=k**-0.5)
    a = a.mT.contiguous().mT if orientation[0] == "T" else a
    b = b.mT.contiguous().mT if orientation[1] == "T" else b
    return Call("matmul", [a, b], a.double() @ b.double(), is_cold=m <= _FEW_ROWS)


def conv(text: str, role: ConvPass, dtype: torch.dtype) -> Call:
    return conv_of(parse_conv(text), role, dtype)


def conv_of(shape: ConvShape, role: ConvPass, dtype: torch.dtype) -> Call:
    source, other = (
        _normal(*shape.of(name), dtype=dtype, scale=scale).to(memory_format=torch.channels_last)
        for name, scale in zip(role.operands, (1, unit_scale(role, shape)), strict=True)
    )
    call = ConvArgs.on(role, shape, source, other)
    return Call(f"_conv_{role}", call[1:], convolve_exactly(role, shape, source, other))


def attend(text: str, which: Pass, dtype: torch.dtype) -> Call:
    shape = attention_shapes.parse(text)
    assert shape is not None
    query, key, value = (_normal(*sizes, dtype=dtype) for sizes in shape.tensor_shapes)
    args = AttentionArgs(query, key, value)._replace(is_causal="causal" in text)
    exact = attention_samples.in_float64(args)
    out, logsumexp = attention.with_logsumexp(exact)
    if which is Pass.FORWARD:
        return Call("_attention", [*args, True], out, 2, is_cold=query.shape[2] <= 8)
    out_grad = torch.randn_like(query) * min(1, key.numel() / query.numel()) ** 0.5
    deltas = (out * out_grad).sum(-1, keepdim=True)
    upstream = attention.Upstream(out_grad, logsumexp.float(), deltas.float())
    expected = attention.gradients(which, exact, upstream)[0]
    return Call("_attention_grad", [*args, True, *upstream, which.value], expected, 4)


def packed_weight(n: int, k: int, mode: str, bits: int) -> PackedWeight:
    generator = torch.Generator("cuda").manual_seed(0)
    return sample_weight(Format.usual(mode, torch.half, bits), n, k, generator, k**-0.5)


def quantized_arguments(input: Tensor, weight: PackedWeight) -> list[object]:
    options = weight.bits, weight.group_size, None, "none", weight.mode
    return [input, *weight[:3], None, *options, *weight[3:5]]


def packed(m: int, k: int, n: int, mode: str, bits: int, operator: str) -> Call:
    weight = packed_weight(n, k, mode, bits)
    dense = quantized.dequantize(weight, torch.float64)
    dense = dense.T if operator == "quantized_linear" else dense
    input = _normal(m, len(dense), dtype=torch.half, scale=min(1, k / len(dense)) ** 0.5)
    arguments = quantized_arguments(input, weight)
    return Call(operator, arguments, input.double() @ dense, 2, is_cold=m <= _FEW_ROWS)


def project(m: int, k: int, widths: tuple[int, ...], bits: int) -> Call:
    """Two weights are a gated pair. 16 bits are dense."""
    format = None if bits == 16 else Format.usual("affine", torch.half, bits)
    activation = "silu" if len(widths) == 2 else None
    projections = Projections(format, tuple(map(Product, widths)), activation, Norm(1e-5))
    input, gain = _normal(m, k, dtype=torch.half), _normal(k, dtype=torch.half, scale=0.5)
    weights = [
        list(packed_weight(n, k, "affine", bits).parts.values())
        if format
        else [_normal(n, k, dtype=torch.half, scale=k**-0.5)]
        for n in widths
    ]
    operands = Operands(input, gain, input, weights, [input] * len(widths))
    expected = projections.reference(operands._replace(input=input.double()))[0]
    arguments = operands.flat(), json.dumps(projections, default=str)
    return Call("_projections", arguments, expected, 2, is_cold=True)


def reference(family: str) -> list[Case]:
    if family == "gemm":
        return [
            partial(gemm, 1, *x[1:], "NT", dtype) for dtype in _DTYPES for x in REFERENCE_SHAPES
        ]
    if family == "conv":
        return [partial(conv, text, ConvPass.FORWARD, torch.half) for _, text in REFERENCE_CONVS]
    if family == "attention":
        texts = attention_shapes.REFERENCE_SHAPES.values()
        return [partial(attend, text, Pass.FORWARD, torch.half) for text in texts]
    if family == "quantized":
        sizes = [(1, *layer) for layer in LLAMA_LAYERS.values()]
        sizes += (8, 4096, 4096), (2048, 4096, 4096), (1, 128, 32)
        return [partial(packed, *own, "affine", 4, "quantized_linear") for own in sizes]
    layers = (2048, 512, 8192), (4096, 1024, 14336)  # Llama 1B and 8B
    return [
        partial(project, 1, k, widths, bits)
        for k, shared, inner in layers
        for widths in ((k, shared, shared), (inner, inner))
        for bits in (16, 4)
    ]


def drawn(family: str, seed: int) -> Iterator[Case]:
    draw = random.Random(f"{family} {seed}")
    while True:
        flops, case = _DRAWS[family](draw)
        if flops <= _MOST_FLOPS:
            yield case


def _size(draw: random.Random, least: int, most: int, multiple: int = 1) -> int:
    """Every octave is as likely as another."""
    size = math.exp(draw.uniform(math.log(least), math.log(most)))
    return max(round(size / multiple), 1) * multiple


def _draw_gemm(draw: random.Random) -> tuple[int, Case]:
    batch = _size(draw, 2, 64) if draw.random() < 0.15 else 1
    orientation = draw.choice(["NT", "NT", "NN", "TN"])
    multiples = draw.choice([(64, 64)] * 5 + [(1, 64), (64, 1)])
    m = _size(draw, 64, 8192, 64) if orientation == "TN" else _size(draw, 1, 8192)
    k, n = (_size(draw, 64, 16384 if batch == 1 else 1024, multiple) for multiple in multiples)
    case = partial(gemm, batch, m, k, n, orientation, draw.choice(_DTYPES))
    return 2 * batch * m * k * n, case


def _draw_conv(draw: random.Random) -> tuple[int, Case]:
    images, side = draw.choice([1, 1, 2, 4, 8, 16, 32]), _size(draw, 7, 128)
    channels, filters = (_size(draw, 16, min(1536, 24576 // side), 16) for _ in range(2))
    taps, stride, groups = draw.choice([1, 3, 3, 3, 5]), draw.choice([1, 1, 1, 2]), 1
    if (kind := draw.random()) < 0.2:
        taps, filters, groups = draw.choice([3, 3, 5, 7]), channels, channels
    elif kind < 0.27:
        channels, side = 3, 2 * side
    text = f"{images}x{channels}x{side}x{side},o{filters},k{taps},s{stride},p{taps // 2},g{groups}"
    role = draw.choice([ConvPass.FORWARD, *ConvPass])
    return parse_conv(text).flops, partial(conv, text, role, draw.choice(_DTYPES))


def _draw_attention(draw: random.Random) -> tuple[int, Case]:
    batch, key_heads = draw.choice([1, 1, 2, 4, 8]), draw.choice([2, 4, 8, 12, 16])
    heads, size = key_heads * draw.choice([1, 1, 4, 8]), draw.choice([64, 64, 80, 128, 128, 256])
    queries = keys = _size(draw, 32, 4096)
    which = draw.choice([Pass.FORWARD, Pass.FORWARD, Pass.QUERY_GRAD, Pass.KEY_VALUE_GRAD])
    if draw.random() < 0.35:
        queries, keys, which = draw.choice([1, 1, 1, 4]), _size(draw, 128, 16384), Pass.FORWARD
    is_causal = queries == keys and draw.random() < 0.5
    text = f"{batch}x{heads}x{queries}x{size},kv{key_heads},s{keys}" + ",causal" * is_causal
    dtype = torch.float32 if size == 64 and draw.random() < 0.4 else torch.half
    return 4 * batch * heads * max(queries, 64) * keys * size, partial(attend, text, which, dtype)


def _draw_quantized(draw: random.Random) -> tuple[int, Case]:
    m = draw.choice([1, 1, 1, 2, 3, 4, 8, 13, _size(draw, 17, 2048), _size(draw, 17, 2048)])
    k, n = _size(draw, 512, 16384, 256), _size(draw, 512, 32768, 128)
    mode, bits = draw.choice([("affine", 4)] * 3 + [("affine", 8), ("nf4", 4), ("q4_k", 4)])
    is_backward = m > _FEW_ROWS and draw.random() < 0.3
    operator = "_quantized_input_grad" if is_backward else "quantized_linear"
    return 2 * max(m, 128) * k * n, partial(packed, m, k, n, mode, bits, operator)


def _draw_projections(draw: random.Random) -> tuple[int, Case]:
    m, k = draw.choice([1, 1, 1, 2, 4]), _size(draw, 512, 8192, 128)
    inner = _size(draw, k, 4 * k, 128)
    widths = draw.choice([(k, k // 4, k // 4), (k, k, k), (inner, inner), (inner,)])
    return 128 * k * sum(widths), partial(project, m, k, widths, draw.choice([16, 4, 4, 8]))


_DRAWS: dict[str, Callable[[random.Random], tuple[int, Case]]] = {
    "gemm": _draw_gemm,
    "conv": _draw_conv,
    "attention": _draw_attention,
    "quantized": _draw_quantized,
    "projections": _draw_projections,
}
FAMILIES = list(_DRAWS)
