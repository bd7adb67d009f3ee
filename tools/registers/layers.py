"""Plans layers of every family, forward and backward, to find the kernels that rules choose."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import mps_ops
from benchmarks.fusion_cases import CASES
from benchmarks.ledger import Ledger
from mps_ops import functional
from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.compiler.scheduling.schedule import retargeted
from mps_ops.compiler.trees import leaves
from mps_ops.families.conv.shapes import REFERENCE_CONVS, parse_conv
from mps_ops.families.gemm.shapes import REFERENCE_SHAPES
from mps_ops.families.quantized.formats import Format
from mps_ops.registry import measurements
from mps_ops.registry.family import KERNEL_SETS
from mps_ops.runtime import device as devices
from mps_ops.runtime.device import Device
from mps_ops.runtime.plan import Kernel

Blank = Callable[..., Tensor]  # makes an operand of a shape
Layer = tuple[str, Callable[..., Any], Sequence[Tensor]]

_SETS_WITHOUT_TILES = "quantize", "dequantize", "implicit split-K"  # no layer here launches them
_FEW_ROWS = 1, 2, 4, 8, 16, 24, 48
_OTHER_CONVS = (
    "1x512x64x64,o512,k3,p1",
    "1x512x7x7,o512,k3,p1",
    "8x240x28x28,o240,k5,p2,g240",
    "8x144x56x56,o144,k5,s2,p2,g144",
    "1x672x7x7,o672,k5,p2,g672",
    "1x960x7x7,o960,k3,p1,g960",
)
_HEAD_SIZES = 40, 64, 72, 80, 96, 128, 160, 256, 512
_FORMATS = [("affine", 4), ("affine", 8), ("nf4", 4), ("q4_0", 4), ("q8_0", 8)]
_FORMATS += [("q4_k", 4), ("q6_k", 6)]


def chosen_kernels(device: Device) -> dict[Kernel, str]:
    """Returns each kernel, with the first layer that launches it. Nothing is left to stock."""
    kinds = _linear, _convolution, _attention, _quantized, _projections, _loops, _training
    whole = (each for each in KERNEL_SETS if each.name in _SETS_WITHOUT_TILES)
    found = {kernel: each.name for each in whole for kernel in each.all_variants()}
    with mock.patch.object(devices, "_current", device):
        for dtype, kind in itertools.product(METAL_TYPES, kinds):
            for label, function, operands in kind(functools.partial(_blank, dtype=dtype)):
                found = dict.fromkeys(_kernels_of(function, operands), label) | found
    return found


def _blank(
    *shape: int, dtype: torch.dtype, channels_last: bool = False, trained: bool = True
) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    tensor = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)
    return tensor.requires_grad_(trained and dtype.is_floating_point)


def _kernels_of(function: Callable[..., Any], operands: Sequence[Tensor]) -> list[Kernel]:
    # On the meta device, only a fused function plans its backward pass.
    fused, ledger = mps_ops.fuse(lambda *tensors: function(*tensors)), Ledger()
    with (
        mock.patch.dict(os.environ, MPS_OPS_STRICT="1"),
        mock.patch.object(measurements, "all_like", return_value={}),
        retargeted("meta", ledger.run_schedule),
        ledger,
    ):
        with torch.no_grad():
            fused(*operands)
        if trained := [operand for operand in operands if operand.requires_grad]:
            results = leaves(Tensor, fused(*operands))
            torch.autograd.grad(results, trained, [torch.empty_like(x) for x in results])
    return sorted(ledger.kernels, key=lambda kernel: kernel.name)


def _linear(blank: Blank) -> Iterator[Layer]:
    def fused(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return functional.linear(x, weight, bias, residual=residual, activation="gelu")

    few_rows = [(f"{rows} rows", rows, 4096, 4096) for rows in _FEW_ROWS]
    odd = [(f"{rows} rows, odd sides", rows, 769, 3073) for rows in (*_FEW_ROWS, 1501)]
    for label, m, k, n in *REFERENCE_SHAPES, *few_rows, *odd:
        yield label, fused, [blank(m, k), blank(n, k), blank(n), blank(m, n)]
        yield f"{label}, matmul", functional.matmul, [blank(m, k), blank(k, n)]


def _convolution(blank: Blank) -> Iterator[Layer]:
    texts = [text for _, text in REFERENCE_CONVS]
    for text, channels_last in itertools.product([*texts, *_OTHER_CONVS], (True, False)):
        shape = parse_conv(text)
        _, _, stride, dilation, padding, _ = zip(shape.down, shape.across, strict=True)
        window: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
        conv = functools.partial(functional.conv2d, **window, groups=shape.groups)
        images = (blank(*shape.of(x), channels_last=channels_last) for x in ("input", "weight"))
        yield (
            f"{text} in {'BHWC' if channels_last else 'NCHW'}",
            conv,
            [*images, blank(shape.filters)],
        )


def _attention(blank: Blank) -> Iterator[Layer]:
    attend = functools.partial(functional.scaled_dot_product_attention, enable_gqa=True)
    for size in _HEAD_SIZES:
        keys = [blank(1, 8, 2048, size) for _ in "kv"]
        causal = functools.partial(attend, is_causal=True)
        yield f"heads of {size}", causal, [blank(1, 32, 2048, size), *keys]
        for queries in 1, 4:
            step = blank(1, 32, queries, size), *keys
            yield f"decoding, heads of {size}", attend, [own.detach() for own in step]
    for size in 64, 128:
        operands = [blank(1, 8, 512, size) for _ in "qkv"]
        yield f"a trained mask, heads of {size}", attend, [*operands, blank(8, 512, 512)]


def _quantized(blank: Blank) -> Iterator[Layer]:
    for (mode, bits), rows in itertools.product(_FORMATS, (1, 2, 4, 8, 16, 2048)):
        x = blank(rows, 4096, trained=rows > 16)
        format = Format.usual(mode, x.dtype, bits)
        shapes = format.part_shapes([4096], 4096).items()
        parts = {name: blank(*shape, dtype=own, trained=False) for name, (shape, own) in shapes}
        linear = functools.partial(_packed_linear, format, list(parts))
        yield f"{rows} rows of {mode}", linear, [x, *parts.values()]


def _packed_linear(format: Format, names: Sequence[str], x: Tensor, *tensors: Tensor) -> Any:
    parts = {"offsets": None} | dict(zip(names, tensors, strict=True))
    layout = {"bits": format.bits, "group_size": format.group_size, "mode": format.mode}
    return torch.ops.mps_ops.quantized_linear(x, **parts, **layout)


def _projections(blank: Blank) -> Iterator[Layer]:
    def three(x: Tensor, gain: Tensor, *weights: Tensor) -> list[Tensor]:
        normal = F.rms_norm(x, gain.shape, gain, 1e-5)
        return [F.linear(normal, weight) for weight in weights]

    def gated(x: Tensor, gain: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        normal = F.rms_norm(x, gain.shape, gain, 1e-5)
        return F.silu(F.linear(normal, gate)) * F.linear(normal, up)

    functions: dict[Callable[..., Any], int] = {three: 3, gated: 2}  # and how many weights
    for rows, (function, count) in itertools.product((1, 2, 4), functions.items()):
        shapes = (rows, 4096), (4096,), *[(4096, 4096)] * count
        yield f"projections of {rows} rows", function, [blank(*s, trained=False) for s in shapes]


def _loops(blank: Blank) -> Iterator[Layer]:
    for label, case in CASES.items():
        first, *others = case.shapes
        operands = blank(*first, channels_last=case.channels_last), *(blank(*s) for s in others)
        yield label, case.function, operands
    for width in 768, 8192:
        norm = CASES["LayerNorm"].function
        yield f"LayerNorm of {width}", norm, [blank(2048, width), blank(width), blank(width)]


def _training(blank: Blank) -> Iterator[Layer]:
    def lora(x: Tensor, base: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return F.linear(x, base) + F.linear(F.linear(x, down), up) * 2

    def stem(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        normal = F.batch_norm(x, None, None, weight, bias, training=True)
        return F.avg_pool2d(F.max_pool2d(normal.relu(), 3, 2, 1), 2)

    x, ids = blank(2048, 2048), blank(2048, dtype=torch.long)
    for rank in 8, 16, 64:
        adapter = blank(rank, 2048), blank(8192, rank)
        yield f"LoRA of rank {rank}", lora, [x, blank(8192, 2048, trained=False), *adapter]
    images = blank(32, 64, 112, 112, channels_last=True)
    yield "BatchNorm and pooling", stem, [images, blank(64), blank(64)]
    yield "embedding", F.embedding, [ids, blank(32000, 2048)]
    yield "the fused loss", functional.linear_cross_entropy, [x, blank(32000, 2048), ids]
