"""The layers that `tune` and `bench` are asked about."""

import argparse
import itertools
import math
import re
import sys

import torch

from mps_ops.cli.machine import CannotRun
from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.planner import problem_of
from mps_ops.families.conv.problem import ConvPass, ConvShape
from mps_ops.families.conv.shapes import NOTATION, REFERENCE_CONVS, parse_conv
from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.families.gemm.shapes import REFERENCE_SHAPES, Shape
from mps_ops.registry.selection import read_problem
from mps_ops.runtime.device import Device
from mps_ops.runtime.plan import INDEX_LIMIT, Unsupported
from mps_ops.runtime.tensor_meta import TensorMeta
from mps_ops.tuning.models import plain_name

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in METAL_TYPES}
_DTYPE_ALIASES = {
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bf16", "bfloat"), "bfloat16"),
}
_MOST_SIMULATED_FLOPS = 1e7

Layers = list[tuple[str, Shape | ConvShape]]  # each with its label

_REFERENCES: dict[str, Layers] = {
    "linear": [(shape.label, shape) for shape in REFERENCE_SHAPES],
    "conv": [(f"{model} {text}", parse_conv(text)) for model, text in REFERENCE_CONVS],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        type=_parse,
        metavar="LAYER",
        help=f"a linear layer, as MxKxN; a channels_last convolution, as {NOTATION}; "
        "or the reference shapes, as linear, conv or a model such as resnet50 (default: all)",
    )
    parser.add_argument(
        "--dtype",
        action="append",
        type=_dtype_name,
        choices=_DTYPES,
        help="or fp32, fp16 or bf16; may be given more than once (default: all three)",
    )


def _dtype_name(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def problems(options: argparse.Namespace, device: Device) -> list[tuple[str, GemmProblem]]:
    """Each with its shape's label."""
    asked = options.shapes or list(_REFERENCES.values())
    if device.simulated:
        print("The GPU is simulated, so these times say nothing about any Mac.", file=sys.stderr)
        if any(len(each) > 1 for each in asked):
            print("For the same reason, the larger shapes are left out.", file=sys.stderr)
            asked = [
                [
                    (label, shape)
                    for label, shape in each
                    if len(each) == 1 or shape.flops < _MOST_SIMULATED_FLOPS
                ]
                for each in asked
            ]
    dtypes = [_DTYPES[name] for name in dict.fromkeys(options.dtype or _DTYPES)]
    layers = itertools.chain(*asked)
    return [
        (label, _problem(label, shape, dtype, device))
        for label, shape in layers
        for dtype in dtypes
    ]


def _problem(
    label: str, shape: Shape | ConvShape, dtype: torch.dtype, device: Device
) -> GemmProblem:
    sizes: list[tuple[int, ...]]
    if isinstance(shape, ConvShape):
        sizes = [shape.of(operand) for operand in ConvPass.FORWARD.value]
    else:
        sizes = [(shape.m, shape.k), (shape.n, shape.k), (shape.m, shape.n)]
    largest = max(map(math.prod, sizes))
    if largest >= INDEX_LIMIT or largest * dtype.itemsize > device.max_buffer_bytes:
        raise CannotRun(f"{label} needs a tensor of {largest} elements, which is too large.")
    x, w, _ = (torch.empty(each, dtype=dtype, device="meta") for each in sizes)
    if isinstance(shape, Shape):
        return read_problem("linear", x, w)
    x, w = (each.to(memory_format=torch.channels_last) for each in (x, w))
    try:
        return problem_of(ConvArgs.on(ConvPass.FORWARD, shape, TensorMeta.of(x), TensorMeta.of(w)))
    except Unsupported as reason:
        raise CannotRun(f"{label} is past our limits: {reason}.") from None


def _parse(typed: str) -> Layers:
    text = re.sub(r"[*\N{MULTIPLICATION SIGN}]", "x", typed.strip().lower())
    text = re.sub(r"\s*([x,])\s*", r"\1", text)
    if text in _REFERENCES:
        return _REFERENCES[text]
    of_model = [
        layer
        for layer in _REFERENCES["conv"]
        if plain_name(layer[0].split()[0]) == plain_name(text)
    ]
    if of_model:
        return of_model
    if re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", text, re.ASCII):
        m, k, n = map(int, text.split("x"))
        return [(text, Shape(text, m, k, n))]
    if "," not in text:
        examples = "512x768x3072, 8x64x56x56,o128,k3,s2,p1, linear or conv"
        raise argparse.ArgumentTypeError(f"expected something like {examples}, not {typed!r}")
    try:
        return [(text, parse_conv(text))]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
