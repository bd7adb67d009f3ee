"""The structs Sweep and Phase of kernels/conv/params.h."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from mps_ops.codegen import parameters
from mps_ops.families.conv.problem import ConvPass, ConvShape, WindowAxis
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import INDEX_LIMIT, Unsupported

PARAMS_FILE = "conv/params.h"
_MOST_PHASES = 128**2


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

    def fields(self) -> tuple[Any, ...]:
        divisor = parameters.divisor
        phases = tuple((divisor(each[0]), divisor(each[1]), *each[2:]) for each in self.phases)
        return (*self[:-1], divisor(len(phases)), phases)


class Sweeps(NamedTuple):
    """What one launch covers."""

    down: Sweep
    across: Sweep

    @property
    def phases(self) -> int:
        return len(self.down.phases) * len(self.across.phases)


def require_modest_window(role: ConvPass, shape: ConvShape) -> None:
    for each in shape.window_axes:
        if each.travel + 2 * each.reach + abs(each.after) + each.stride >= INDEX_LIMIT:
            raise Unsupported("the padding, stride or dilation reaches 2^31")
    if role is ConvPass.TRANSPOSED and shape.down.phases * shape.across.phases > _MOST_PHASES:
        raise Unsupported(
            f"the strides of a transposed convolution multiply to over {_MOST_PHASES}"
        )


def sweeps_of(role: ConvPass, shape: ConvShape) -> list[Sweeps]:
    down, across = map(_transposed if role is ConvPass.TRANSPOSED else _forward, shape.window_axes)
    return [Sweeps(*pair) for pair in itertools.product(down, across)]


def _forward(window_axis: WindowAxis) -> Iterator[Sweep]:
    phase = Phase(window_axis.outputs, window_axis.taps, -window_axis.before)
    yield Sweep(window_axis.size, window_axis.stride, window_axis.dilation, 1, [phase])


def _transposed(window_axis: WindowAxis) -> Iterator[Sweep]:
    """Taps go backwards, so that the window goes forwards."""
    common = math.gcd(window_axis.stride, window_axis.dilation)
    taps_by_phase: dict[int, list[int]] = {}
    for tap in range(window_axis.taps):
        first_output = (tap * window_axis.dilation - window_axis.before) % window_axis.stride
        taps_by_phase.setdefault(first_output, []).append(tap)

    phases = []
    for first_output in range(window_axis.phases):
        taps = taps_by_phase.get(first_output, [])
        first_tap = max(taps, default=0)
        first_source = (
            first_output + window_axis.before - first_tap * window_axis.dilation
        ) // window_axis.stride
        outputs = cdiv(window_axis.size - first_output, window_axis.stride)
        phases.append(Phase(outputs, len(taps), first_source, first_tap, first_output))

    most = parameters.constant(PARAMS_FILE, "MAX_PHASES")
    for start in range(0, len(phases), most):
        some = phases[start : start + most]
        yield Sweep(
            window_axis.outputs,
            1,
            window_axis.dilation // common,
            -window_axis.stride // common,
            some,
        )
