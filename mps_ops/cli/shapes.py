"""The linear layers that `tune` and `bench` are asked about."""

import argparse
import re
import sys

import torch

from mps_ops.cli.machine import CannotRun
from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.registry.choice import read_problem
from mps_ops.registry.problems import GemmProblem
from mps_ops.registry.reference_shapes import REFERENCE_SHAPES, Shape
from mps_ops.runtime.device import Device
from mps_ops.runtime.plan import INDEX_LIMIT

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in METAL_TYPES}
_MOST_SIMULATED_FLOPS = 1e7


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        type=_parse,
        metavar="MxKxN",
        help="an input of M x K and a weight of N x K (default: the reference shapes)",
    )
    parser.add_argument(
        "--dtype",
        action="append",
        choices=_DTYPES,
        help="may be given more than once (default: all three)",
    )


def problems(options: argparse.Namespace, device: Device) -> list[tuple[str, GemmProblem]]:
    """Each with its shape's label."""
    shapes = options.shapes or REFERENCE_SHAPES
    if device.simulated:
        print("The GPU is simulated, so these times say nothing about any Mac.", file=sys.stderr)
        if not options.shapes:
            print("For the same reason, the larger shapes are left out.", file=sys.stderr)
            shapes = [shape for shape in shapes if shape.flops < _MOST_SIMULATED_FLOPS]
    dtypes = [_DTYPES[name] for name in dict.fromkeys(options.dtype or _DTYPES)]
    return [(each.label, _problem(each, dtype, device)) for each in shapes for dtype in dtypes]


def _problem(shape: Shape, dtype: torch.dtype, device: Device) -> GemmProblem:
    _, m, k, n = shape
    largest = max(m * k, n * k, m * n)
    if largest >= INDEX_LIMIT or largest * dtype.itemsize > device.max_buffer_bytes:
        raise CannotRun(f"{shape.label} needs a tensor of {largest} elements, which is too large.")
    x, w = (torch.empty(rows, k, dtype=dtype, device="meta") for rows in (m, n))
    return read_problem("linear", x, w)


def _parse(text: str) -> Shape:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"expected three sizes, as in 512x768x3072, not {text!r}")
    m, k, n = map(int, text.split("x"))
    return Shape(text, m, k, n)
