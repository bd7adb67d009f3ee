"""Fills the structs Sweep and Phase of kernels/conv/params.h."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from mps_ops.codegen import parameters
from mps_ops.families.conv.problem import ConvPass, ConvShape, WindowAxis
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import INDEX_LIMIT, Unsupported

PARAMS_FILE = "conv/params.h"
_MAX_TOTAL_PHASES = 128**2


class Phase(NamedTuple):
    outputs: int
    taps: int
    first_source: int
    first_tap: int = 0
    first_output: int = 0


class Sweep(NamedTuple):
    source_size: int
    stride: int
    dilation: int
    tap_step: int
    phases: list[Phase]

    @property
    def most_outputs(self) -> int:
        return self.phases[0].outputs

    def fields(self) -> tuple[object, ...]:
        divisor = parameters.divisor
        phases = tuple((*map(divisor, phase[:2]), *phase[2:]) for phase in self.phases)
        return (*self[:-1], divisor(len(phases)), phases)


class Sweeps(NamedTuple):
    """One launch covers these phases."""

    down: Sweep
    across: Sweep

    @property
    def phases(self) -> int:
        return len(self.down.phases) * len(self.across.phases)


def require_modest_window(role: ConvPass, shape: ConvShape) -> None:
    for axis in shape.window_axes:
        if axis.travel + 2 * axis.reach + abs(axis.after) + axis.stride >= INDEX_LIMIT:
            raise Unsupported("the padding, stride or dilation reaches 2^31")
    if role is ConvPass.TRANSPOSED and shape.down.phases * shape.across.phases > _MAX_TOTAL_PHASES:
        raise Unsupported(
            f"the strides of a transposed convolution multiply to over {_MAX_TOTAL_PHASES}"
        )


def sweeps_of(role: ConvPass, shape: ConvShape) -> list[Sweeps]:
    down, across = map(_transposed if role is ConvPass.TRANSPOSED else _forward, shape.window_axes)
    return [Sweeps(*pair) for pair in itertools.product(down, across)]


def _forward(axis: WindowAxis) -> Iterator[Sweep]:
    phase = Phase(axis.outputs, axis.taps, -axis.before)
    yield Sweep(axis.size, axis.stride, axis.dilation, 1, [phase])


def _transposed(axis: WindowAxis) -> Iterator[Sweep]:
    """Splits the axis into phases. Taps run backwards, so that the window runs forwards."""
    common = math.gcd(axis.stride, axis.dilation)
    taps_by_phase: dict[int, list[int]] = {}
    for tap in range(axis.taps):
        first_output = (tap * axis.dilation - axis.before) % axis.stride
        taps_by_phase.setdefault(first_output, []).append(tap)

    phases = []
    for first_output in range(axis.phases):
        taps = taps_by_phase.get(first_output, [])
        first_tap = max(taps, default=0)
        first_source = (first_output + axis.before - first_tap * axis.dilation) // axis.stride
        outputs = cdiv(axis.size - first_output, axis.stride)
        phases.append(Phase(outputs, len(taps), first_source, first_tap, first_output))

    most = parameters.constant(PARAMS_FILE, "MAX_PHASES")
    for start in range(0, len(phases), most):
        some = phases[start : start + most]
        yield Sweep(axis.outputs, 1, axis.dilation // common, -axis.stride // common, some)
