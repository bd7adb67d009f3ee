"""Indices as linear functions of a kernel's loop counters, so that no view costs a division."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mps_ops.compiler.ir import layouts
from mps_ops.compiler.ir.layouts import Sizes


class Linear(NamedTuple):
    """start + steps . counters"""

    start: int
    steps: tuple[int, ...]

    @property
    def counters(self) -> set[int]:
        return {counter for counter, step in enumerate(self.steps) if step}

    def shifted(self, by: int) -> "Linear":
        return Linear(self.start + by, self.steps)


Index = tuple[Linear, ...]  # one for each axis of a node


class NotLinear(Exception):
    pass


class NeedsLoop(Exception):
    """The index would be linear in this other loop. The kernel is then drafted afresh."""

    def __init__(self, loop: "Nest") -> None:
        self.loop = loop


class Nest(NamedTuple):
    """The loop. Its first `extra` counters serve reductions alone, and not the largest result."""

    sizes: Sizes  # innermost first, and none of them 1
    extra: int = 0

    @property
    def zero(self) -> Linear:
        return Linear(0, (0,) * len(self.sizes))

    def combine(self, index: Sequence[Linear], weights: Sequence[int], start: int = 0) -> Linear:
        steps = [0] * len(self.sizes)
        for term, weight in zip(index, weights, strict=True):
            start += term.start * weight
            for counter, step in enumerate(term.steps):
                steps[counter] += step * weight
        return Linear(start, tuple(steps))

    def counting(self, counters: Iterable[int]) -> Linear:
        """Goes through 0, 1, 2 and so on as these counters do, the first of them fastest."""
        steps, step = [0] * len(self.sizes), 1
        for counter in counters:
            steps[counter] = step
            step *= self.sizes[counter]
        return Linear(0, tuple(steps))

    def highest(self, term: Linear) -> int:
        pairs = zip(term.steps, self.sizes, strict=True)
        return term.start + sum(step * (size - 1) for step, size in pairs)

    def digits(self, number: Linear, shape: Sizes, axes: Sequence[int]) -> dict[int, Linear]:
        """Its place along each of these axes, which are innermost first."""
        found = {}
        axes = [axis for axis in axes if shape[axis] != 1]
        for axis in axes[:-1]:
            number, found[axis] = self._divide(number, shape[axis])
        return found | dict.fromkeys(axes[-1:], number)

    def _divide(self, number: Linear, divisor: int) -> tuple[Linear, Linear]:
        quotient = Linear(number.start // divisor, tuple(step // divisor for step in number.steps))
        rest = Linear(number.start % divisor, tuple(step % divisor for step in number.steps))
        if self.highest(rest) < divisor:
            return quotient, rest
        for counter, (step, size) in enumerate(zip(rest.steps, self.sizes, strict=True)):
            if (
                step
                and divisor % step == 0
                and step * size > divisor
                and step * size % divisor == 0
            ):
                halves = divisor // step, step * size // divisor
                sizes = (*self.sizes[:counter], *halves, *self.sizes[counter + 1 :])
                raise NeedsLoop(Nest(sizes, self.extra + (counter < self.extra)))
        raise NotLinear

    def index_from(self, digits: dict[int, Linear], rank: int) -> Index:
        return tuple(digits.get(axis, self.zero) for axis in range(rank))

    def reshaped(self, index: Index, shape: Sizes, other: Sizes) -> Index:
        """The same element's index in another shape."""
        digits: dict[int, Linear] = {}
        for own_run, other_run in layouts.runs(shape, other):
            strides = layouts.strides_in(own_run, shape)
            digits |= self.digits(self.combine(index, strides), other, other_run)
        return self.index_from(digits, len(other))

    def broadcast(self, index: Index, shape: Sizes) -> Index:
        """The index into an operand of this shape."""
        own = zip(index[len(index) - len(shape) :], shape, strict=True)
        return tuple(self.zero if size == 1 else term for term, size in own)
