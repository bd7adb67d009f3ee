"""Parses the layers that `tune` and `bench` are asked about."""

import argparse
import itertools
import re
import sys
from collections.abc import Sequence

import torch

from mps_ops.cli.machine import CannotRun
from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.registry.family import FAMILIES, BenchmarkShape, Problem
from mps_ops.registry.selection import read_problem
from mps_ops.runtime.device import Device
from mps_ops.runtime.plan import INDEX_LIMIT, Unsupported
from mps_ops.tuning.models import plain_name

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in METAL_TYPES}
_DTYPE_ALIASES = {
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bf16", "bfloat"), "bfloat16"),
}
_MAX_SIMULATED_FLOPS = 1e7


def add_arguments(parser: argparse.ArgumentParser, default: str = "all reference shapes") -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        type=_parse,
        metavar="LAYER",
        help=f"a shape such as {_examples()}; or a model's reference shapes, such as resnet50 "
        f"(default: {default})",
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


def problems(options: argparse.Namespace, device: Device) -> list[tuple[str, Problem]]:
    """Returns each problem that was asked for, with the label of its shape."""
    asked = options.shapes or [shapes for _, shapes in _whole_groups()]
    if device.simulated:
        print("The GPU is simulated, so these times say nothing about any Mac.", file=sys.stderr)
        if any(len(group) > 1 for group in asked):
            print("For the same reason, the larger shapes are left out.", file=sys.stderr)
    shapes = [
        shape
        for group in asked
        for shape in group
        if not device.simulated or len(group) == 1 or shape.flops < _MAX_SIMULATED_FLOPS
    ]
    cases = itertools.product(shapes, dtypes(options))
    return [(shape.label, _problem(shape, dtype, device)) for shape, dtype in cases]


def dtypes(options: argparse.Namespace) -> list[torch.dtype]:
    return [_DTYPES[name] for name in dict.fromkeys(options.dtype or _DTYPES)]


def _problem(shape: BenchmarkShape, dtype: torch.dtype, device: Device) -> Problem:
    label, largest = shape.label, shape.largest_numel
    if largest >= INDEX_LIMIT or largest * dtype.itemsize > device.max_buffer_bytes:
        raise CannotRun(f"{label} needs a tensor of {largest} elements, which is too large.")
    layout = torch.channels_last if shape.channels_last else torch.contiguous_format
    tensors = (torch.empty(size, dtype=dtype, device="meta") for size in shape.tensor_shapes)
    others = shape.other_arguments
    others = others(dtype) if callable(others) else others
    arguments = *(tensor.to(memory_format=layout) for tensor in tensors), *others
    try:
        return read_problem(shape.operator, *arguments)
    except Unsupported as reason:
        raise CannotRun(f"{label} is past our limits: {reason}.") from None


def _whole_groups() -> list[tuple[str, Sequence[BenchmarkShape]]]:
    groups = (list(family.benchmark_shapes.items()) for family in FAMILIES.values())
    return [own[0] for own in groups if own]


def _examples() -> str:
    shapes = [family.shape_example for family in FAMILIES.values() if family.shape_example]
    *others, last = *shapes, *(name for name, _ in _whole_groups())
    return f"{', '.join(others)} or {last}"


def _parse(typed: str) -> Sequence[BenchmarkShape]:
    text = re.sub(r"[*\N{MULTIPLICATION SIGN}]", "x", typed.strip().lower())
    text = re.sub(r"\s*([x,])\s*", r"\1", text)
    for family in FAMILIES.values():
        for name, shapes in family.benchmark_shapes.items():
            if plain_name(name) == plain_name(text):
                return shapes
        try:
            if shape := family.parse_shape(text):
                return [shape]
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
    raise argparse.ArgumentTypeError(f"expected something like {_examples()}, not {typed!r}")
