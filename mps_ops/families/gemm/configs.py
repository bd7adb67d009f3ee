"""Defines a config for each kind of GEMM kernel, and when it is legal."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeVar

from mps_ops.families.gemm.problem import VECTOR_BYTES, GemmProblem
from mps_ops.registry.family import Config
from mps_ops.runtime import settings
from mps_ops.runtime.device import OLDEST_FAMILY, Device
from mps_ops.runtime.integers import cdiv

SIMDGROUP_WIDTH = 32
OLDEST_MPP_MACOS = (26, 2)
_STAGE_PADDING = 8  # elements at most; see kernels/gemm/simdgroup_tiling.h
_MPP_REACH = 2**31  # bytes; llama.cpp#28748
_MPP_PITCH_LIMIT = 2**16  # elements; llama.cpp#27064 reports wrong results from here
_MAX_PASSES = 4  # over b, for a kernel that stages nothing
_MAX_GATHERS = 32  # by one thread in one step; each keeps an address in registers

SomeConfig = TypeVar("SomeConfig", bound="GemmConfig")


@dataclass(frozen=True)
class GemmConfig(Config, ABC):
    tile_m: int
    tile_n: int
    # These two are read at run time, so they cost no compilation.
    swizzle: int = field(default=1, kw_only=True)  # rows of tiles walked together; a power of two
    splits: int = field(default=1, kw_only=True)  # the most slices for split-K

    can_swizzle: ClassVar[bool] = True
    can_split: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.splits < 1 or self.swizzle < 1 or self.swizzle & (self.swizzle - 1):
            raise ValueError(
                "splits must be 1 or more, and swizzle a power of two; "
                f"got {self.splits} and {self.swizzle}"
            )

    def __str__(self) -> str:
        schedule = {"swizzle": self.swizzle, "split": self.splits}
        return " ".join([self._describe(), *(f"{k}{n}" for k, n in schedule.items() if n > 1)])

    @abstractmethod
    def _describe(self) -> str: ...

    @property
    @abstractmethod
    def threads(self) -> int: ...

    def unscheduled(self: SomeConfig) -> SomeConfig:
        """Returns the tile alone, without swizzle or split-K."""
        return replace(self, swizzle=1, splits=1)

    def tile_count(self, problem: GemmProblem) -> int:
        return cdiv(problem.n, self.tile_n) * cdiv(problem.m, self.tile_m) * problem.batch

    def threadgroup_bytes(self, problem: GemmProblem) -> int:
        return 0

    @staticmethod
    def unsupported_reason(device: Device) -> str | None:
        """Says why the device cannot run this kind of kernel, if it cannot."""
        if device.family < OLDEST_FAMILY:
            return f"needs a GPU of the Apple{OLDEST_FAMILY} family (M1) or later"
        return None

    def rejection(self, problem: GemmProblem, device: Device) -> str | None:
        """Says why the device cannot run this config, if it cannot."""
        if unsupported_reason := self.unsupported_reason(device):
            return unsupported_reason
        if self.threads > device.max_threads_per_threadgroup:
            return f"needs {self.threads} threads, over {device.max_threads_per_threadgroup}"
        if (needed := self.threadgroup_bytes(problem)) > (limit := device.max_threadgroup_bytes):
            return f"needs {needed} bytes of threadgroup memory, over {limit}"
        return None

    def mismatch(self, problem: GemmProblem) -> str | None:
        """Says why this config does not suit the operands, if it does not."""
        return None

    def may_replace(self, rule: "GemmConfig") -> bool:
        """Says whether the cost model may put this in place of a rule's tile on an Apple GPU.

        The peers have measured theirs on a full GPU, so ours may only be smaller.
        """
        return type(self) is type(rule) and self.tile_m * self.tile_n <= rule.tile_m * rule.tile_n

    def _gather_mismatch(self, problem: GemmProblem, depth: int) -> str | None:
        """Checks the limits of kernels/conv/gather_loader.h."""
        for outer, layout in (self.tile_m, problem.a), (self.tile_n, problem.b):
            width = VECTOR_BYTES // problem.dtype.itemsize if layout.vectorized else 1
            if self.threads % ((depth if layout.k_contiguous else outer) // width):
                return "cannot gather whole lines with its threads"
            if outer * depth > _MAX_GATHERS * width * self.threads:
                return "has too few threads to gather single elements"
        return None


@dataclass(frozen=True)
class SimdgroupConfig(GemmConfig):
    tile_k: int
    simdgroups_m: int
    simdgroups_n: int
    prefetch: bool = False

    def _describe(self) -> str:
        tile = f"{self.tile_m}x{self.tile_n}x{self.tile_k}"
        return f"{tile} sg{self.simdgroups_m}x{self.simdgroups_n}{' prefetch' * self.prefetch}"

    @property
    def threads(self) -> int:
        return SIMDGROUP_WIDTH * self.simdgroups_m * self.simdgroups_n

    @property
    def steps_to_loop(self) -> int:
        """Returns how many steps along K a self-test needs to go round the main loop."""
        return 3 if self.prefetch else 2

    def threadgroup_bytes(self, problem: GemmProblem) -> int:
        staged = 0
        for outer, layout in (self.tile_m, problem.a), (self.tile_n, problem.b):
            lines, length = (outer, self.tile_k) if layout.k_contiguous else (self.tile_k, outer)
            staged += lines * (length + _STAGE_PADDING)
        return staged * problem.dtype.itemsize

    def mismatch(self, problem: GemmProblem) -> str | None:
        return self._gather_mismatch(problem, self.tile_k) if problem.gathers else None


@dataclass(frozen=True)
class _CooperativeConfig(GemmConfig):
    """All of its simdgroups work on the whole tile."""

    simdgroups: int

    label: ClassVar[str]

    def _describe(self) -> str:
        return f"{self.label} {self.tile_m}x{self.tile_n} sg{self.simdgroups}"

    @property
    def threads(self) -> int:
        return SIMDGROUP_WIDTH * self.simdgroups


@dataclass(frozen=True)
class MppConfig(_CooperativeConfig):
    label = "mpp"
    staged_depth: ClassVar[int] = 32  # of a convolution's tiles. macOS 26.1 needed a multiple of 32

    def threadgroup_bytes(self, problem: GemmProblem) -> int:
        staged = (self.tile_m + self.tile_n) * self.staged_depth * problem.dtype.itemsize
        return staged if problem.gathers else 0

    @staticmethod
    def unsupported_reason(device: Device) -> str | None:
        if device.macos_version < OLDEST_MPP_MACOS:
            return "needs macOS {}.{} or later".format(*OLDEST_MPP_MACOS)
        if (version := settings.shader_options().metal_version) not in (None, "4.0"):
            return f"needs Metal 4.0, but PYTORCH_MPS_METAL_VERSION is {version}"
        return GemmConfig.unsupported_reason(device)

    def mismatch(self, problem: GemmProblem) -> str | None:
        if problem.gathers:
            return self._gather_mismatch(problem, self.staged_depth)
        if problem.k == 0:
            return "needs K of 1 or more"
        for layout, pitch in zip((problem.a, problem.b), problem.pitches, strict=True):
            if pitch is None:
                return "needs operands with a stride of 1, and lines that do not overlap"
            if pitch >= _MPP_PITCH_LIMIT:
                return f"is not trusted with a stride of {_MPP_PITCH_LIMIT} or more"
            if not layout.k_contiguous and problem.k * pitch * problem.dtype.itemsize >= _MPP_REACH:
                return "cannot reach 2 GB into an operand"
        if self.tile_m * problem.n * 4 >= _MPP_REACH:
            return "cannot reach 2 GB into the output"
        return None


@dataclass(frozen=True)
class ThinConfig(_CooperativeConfig):
    label = "thin"
    can_swizzle = False

    def threadgroup_bytes(self, problem: GemmProblem) -> int:
        return 4 * math.prod((self.simdgroups, self.tile_m, self.tile_n))

    def may_replace(self, rule: GemmConfig) -> bool:
        """With fewer rows it would read the weight again, and Apple's caches are small."""
        return super().may_replace(rule) and self.tile_m == rule.tile_m

    def mismatch(self, problem: GemmProblem) -> str | None:
        if problem.gathers:
            return "is for plain matrices"
        most = _MAX_PASSES * self.tile_m
        return f"is for M up to {most}" if problem.m > most else None


@dataclass(frozen=True)
class GemvConfig(ThinConfig):
    b_k_contiguous: bool

    label = "gemv"

    def mismatch(self, problem: GemmProblem) -> str | None:
        if problem.b.k_contiguous != self.b_k_contiguous:
            return "is for weights of the other orientation"
        return super().mismatch(problem)
