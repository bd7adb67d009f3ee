"""Describes a convolution to the registry. kernels/conv/params.h explains the terms."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.runtime.integers import cdiv


class ConvPass(enum.Enum):
    """Each of input, weight and output follows from the other two."""

    FORWARD = ("input", "weight", "output")
    TRANSPOSED = ("output", "weight", "input")
    WEIGHT_GRAD = ("input", "output", "weight")

    def __init__(self, source: str, other: str, result: str) -> None:
        self.source, self.other, self.result = source, other, result
        self.operands = source, other

    def __str__(self) -> str:
        return self.name.lower()


class WindowAxis(NamedTuple):
    """Says how the window moves along one axis of the input."""

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0  # padding; if negative, it crops

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def travel(self) -> int:
        return self.before + self.size + self.after - self.reach

    @property
    def outputs(self) -> int:
        return self.travel // self.stride + 1

    @property
    def phases(self) -> int:
        return min(self.stride, self.size)

    def largest_phase(self) -> "WindowAxis":
        """Returns the transposed convolution's largest phase, as a forward convolution."""
        common = math.gcd(self.stride, self.dilation)
        phase = WindowAxis(0, cdiv(self.taps * common, self.stride), 1, self.dilation // common)
        return phase._replace(size=cdiv(self.size, self.stride) + phase.reach - 1)


class ConvShape(NamedTuple):
    """These are the sizes of the forward convolution, whatever the pass."""

    images: int
    channels: int
    filters: int
    groups: int
    down: WindowAxis
    across: WindowAxis

    def of(self, operand: str) -> tuple[int, int, int, int]:
        """Returns the shape that torch gives the input, the weight or the output."""
        if operand == "weight":
            return self.filters, self.channels // self.groups, self.down.taps, self.across.taps
        if operand == "input":
            return self.images, self.channels, self.down.size, self.across.size
        return self.images, self.filters, self.down.outputs, self.across.outputs

    @property
    def window_axes(self) -> tuple[WindowAxis, WindowAxis]:
        return self.down, self.across

    def window_axes_in(self, role: ConvPass) -> tuple[WindowAxis, WindowAxis]:
        """Returns the window axes that this pass's kernel sees."""
        if role is ConvPass.TRANSPOSED:
            return self.down.largest_phase(), self.across.largest_phase()
        return self.window_axes

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.of("output")) * math.prod(self.of("weight")[1:])

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels == self.filters

    @property
    def is_pointwise(self) -> bool:
        return self.groups == 1 and all(
            axis == WindowAxis(axis.size, 1) for axis in self.window_axes
        )

    def describe_window(self) -> str:
        """Returns words such as "3x3 stride2x2 groups8"."""
        down, across = self.window_axes
        words = [f"{down.taps}x{across.taps}"]
        if (down.stride, across.stride) != (1, 1):
            words.append(f"stride{down.stride}x{across.stride}")
        if (down.dilation, across.dilation) != (1, 1):
            words.append(f"dilation{down.dilation}x{across.dilation}")
        if self.groups > 1:
            words.append("depthwise" if self.is_depthwise else f"groups{self.groups}")
        return " ".join(words)


@dataclass(frozen=True, kw_only=True)
class ConvProblem(GemmProblem):
    """The inherited fields are its implicit GEMM's, whose batch counts groups and phases."""

    role: ConvPass
    shape: ConvShape
    channels_last: tuple[bool, bool, bool]  # for the source, the other operand and the result
    is_plain: bool = False  # a 1 x 1 convolution whose operands are matrices without a copy

    @property
    def gathers(self) -> bool:
        return not self.is_plain

    @property
    def flops(self) -> int:
        return self.shape.flops

    @property
    def window_axes(self) -> tuple[WindowAxis, WindowAxis]:
        return self.shape.window_axes_in(self.role)

    @property
    def orientation(self) -> str:
        layouts = "/".join("BHWC" if flag else "BCHW" for flag in self.channels_last)
        return f"conv {self.role} {self.shape.describe_window()} {layouts}"

    def __str__(self) -> str:
        image = "x".join(map(str, self.shape.of("input")))
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{image} to {self.shape.filters} {self.orientation} {dtype}"
