"""The structs Sweep and Phase of kernels/conv/params.h."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from mps_ops.codegen import parameters
from mps_ops.registry.conv_problems import ConvShape, Role, Slide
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


def require_modest_window(role: Role, shape: ConvShape) -> None:
    for each in shape.slides:
        if each.travel + 2 * each.reach + abs(each.after) + each.stride >= INDEX_LIMIT:
            raise Unsupported("the padding, stride or dilation reaches 2^31")
    if role is Role.TRANSPOSED and shape.down.phases * shape.across.phases > _MOST_PHASES:
        raise Unsupported(
            f"the strides of a transposed convolution multiply to over {_MOST_PHASES}"
        )


def sweeps_of(role: Role, shape: ConvShape) -> list[Sweeps]:
    down, across = map(_transposed if role is Role.TRANSPOSED else _forward, shape.slides)
    return [Sweeps(*pair) for pair in itertools.product(down, across)]


def _forward(slide: Slide) -> Iterator[Sweep]:
    phase = Phase(slide.outputs, slide.taps, -slide.before)
    yield Sweep(slide.size, slide.stride, slide.dilation, 1, [phase])


def _transposed(slide: Slide) -> Iterator[Sweep]:
    """Taps go backwards, so that the window goes forwards."""
    common = math.gcd(slide.stride, slide.dilation)
    taps_by_phase: dict[int, list[int]] = {}
    for tap in range(slide.taps):
        first_output = (tap * slide.dilation - slide.before) % slide.stride
        taps_by_phase.setdefault(first_output, []).append(tap)

    phases = []
    for first_output in range(slide.phases):
        taps = taps_by_phase.get(first_output, [])
        first_tap = max(taps, default=0)
        first_source = (first_output + slide.before - first_tap * slide.dilation) // slide.stride
        outputs = -(-(slide.size - first_output) // slide.stride)
        phases.append(Phase(outputs, len(taps), first_source, first_tap, first_output))

    most = parameters.constant(PARAMS_FILE, "MAX_PHASES")
    for start in range(0, len(phases), most):
        some = phases[start : start + most]
        yield Sweep(slide.outputs, 1, slide.dilation // common, -slide.stride // common, some)
