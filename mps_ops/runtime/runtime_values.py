"""Numbers that stay out of a plan's key, and are written into kernels' parameters at each call."""

from typing import NamedTuple


class CallFloat(NamedTuple):
    """A float argument, as a planner sees it."""

    position: int  # among the call's floats


class CallInt(NamedTuple):
    """A run-time int argument that has no bounds yet. Plan.bounded() gives it some."""

    position: int  # among the call's run-time ints


class RuntimeInt(NamedTuple):
    """A run-time int. The executor checks its inclusive bounds before the plan's first step."""

    position: int
    low: int
    high: int
    name: str  # for the error


class Patch(NamedTuple):
    """Writes base + scale * argument into packed parameters, as a 32-bit integer."""

    argument: RuntimeInt
    byte_offset: int
    scale: int = 1
    base: int = 0

    def value_at(self, argument: int) -> int:
        return self.base + self.scale * argument


class ProgramParams(NamedTuple):
    """A generated program's own parameters, which are bound after the tensors."""

    packed: bytes = b""
    floats: tuple[tuple[int, int], ...] = ()  # a CallFloat's position, and its byte in `packed`
    patches: tuple[Patch, ...] = ()
