"""Defines the configs that only convolutions have."""

from dataclasses import asdict, dataclass, replace

import torch

from mps_ops.families.conv.problem import ConvPass, ConvProblem
from mps_ops.families.gemm.configs import GemmConfig, SimdgroupConfig
from mps_ops.families.gemm.problem import GemmProblem, OperandLayout

WINOGRAD_SCRATCH_LIMIT = 256_000_000  # bytes
WINOGRAD_PLANES = 16

_STAGED_TAP_BYTES = 144  # see kernels/conv/depthwise.metal
_MAX_LINE = 40  # vec4s, which a thread keeps in registers


@dataclass(frozen=True)
class DepthwiseConfig(GemmConfig):
    """Its tile is the rows and columns of pixels that one thread computes."""

    can_swizzle = False
    can_split = False

    def _describe(self) -> str:
        return f"depthwise {self.tile_m}x{self.tile_n}"

    @property
    def threads(self) -> int:
        return 128

    def threadgroup_bytes(self, problem: GemmProblem) -> int:
        if self.mismatch(problem) or not isinstance(problem, ConvProblem):
            return 0
        down, across = problem.window_axes
        stages_weight = problem.role is not ConvPass.WEIGHT_GRAD
        return down.taps * across.taps * _STAGED_TAP_BYTES * stages_weight

    def mismatch(self, problem: GemmProblem) -> str | None:
        if not (
            isinstance(problem, ConvProblem) and problem.gathers and problem.shape.is_depthwise
        ):
            return "is for one channel and one filter in each group"
        down, across = problem.window_axes
        if self.tile_m > 1 and (down.dilation > 1 or problem.role is ConvPass.WEIGHT_GRAD):
            return "takes one row at a time under a dilation, and for a weight's gradient"
        if self.tile_m > 1 and down.stride >= down.taps:
            return "takes one row at a time where rows share no line"
        if (self.tile_n - 1) * across.stride + across.reach > _MAX_LINE:
            return f"cannot hold a line of over {_MAX_LINE} pixels"
        return None


@dataclass(frozen=True)
class WinogradConfig(SimdgroupConfig):
    """Its tile is that of its GEMMs."""

    can_swizzle = False
    can_split = False
    error_allowance = 3  # see docs/convolution.md

    @classmethod
    def on(cls, tile: SimdgroupConfig) -> "WinogradConfig":
        return cls(**asdict(tile))

    @property
    def multiplier(self) -> SimdgroupConfig:
        return SimdgroupConfig(**asdict(self.unscheduled()))

    def _describe(self) -> str:
        return f"winograd {super()._describe()}"

    def threadgroup_bytes(self, problem: GemmProblem) -> int:
        along_k, across_k = OperandLayout(True, True), OperandLayout(False, True)
        planes = (replace(problem, a=along_k, b=b) for b in (along_k, across_k))
        return max(map(self.multiplier.threadgroup_bytes, planes))

    def mismatch(self, problem: GemmProblem) -> str | None:
        if not isinstance(problem, ConvProblem) or problem.role is ConvPass.WEIGHT_GRAD:
            return "is for convolutions, forward or transposed"
        shape = problem.shape
        windows = {(axis.taps, axis.stride, axis.dilation) for axis in shape.window_axes}
        if windows != {(3, 1, 1)} or shape.groups > 1:
            return "is for 3 x 3 windows with no stride, dilation or groups"
        if problem.dtype == torch.bfloat16:
            return "rounds too often for bfloat16"
        weights = WINOGRAD_PLANES * (shape.channels + 7) * (shape.filters + 7)
        if weights * problem.dtype.itemsize > 0.9 * WINOGRAD_SCRATCH_LIMIT:
            return "has no room for so large a weight"
        return None
