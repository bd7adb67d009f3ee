"""The ways to run a GEMM. This is the only list of tiles."""

from dataclasses import dataclass

from mps_ops.registry.problems import GemmProblem
from mps_ops.runtime.device import OLDEST_FAMILY, Device

SIMDGROUP_WIDTH = 32
_STAGE_PADDING = 8  # elements at most; see kernels/gemm/simdgroup.metal


@dataclass(frozen=True)
class SimdgroupConfig:
    tile_m: int
    tile_n: int
    tile_k: int
    simdgroups_m: int
    simdgroups_n: int
    prefetch: bool = False
    swizzle: int = 1  # how many rows of tiles are walked together; a power of two

    def __str__(self) -> str:
        tile = f"{self.tile_m}x{self.tile_n}x{self.tile_k}"
        options = " prefetch" * self.prefetch + f" swizzle{self.swizzle}" * (self.swizzle > 1)
        return f"{tile} sg{self.simdgroups_m}x{self.simdgroups_n}{options}"

    @property
    def threads(self) -> int:
        return SIMDGROUP_WIDTH * self.simdgroups_m * self.simdgroups_n

    def tiles(self, problem: GemmProblem) -> tuple[int, int, int]:
        return -(-problem.n // self.tile_n), -(-problem.m // self.tile_m), problem.batch

    @staticmethod
    def obstacle(device: Device) -> str | None:
        if device.family < OLDEST_FAMILY:
            return f"needs simdgroup matrices, which came with the Apple{OLDEST_FAMILY} family"
        return None

    def rejection(self, problem: GemmProblem, device: Device) -> str | None:
        if obstacle := self.obstacle(device):
            return obstacle
        if self.threads > device.max_threads_per_threadgroup:
            return f"needs {self.threads} threads, over {device.max_threads_per_threadgroup}"
        staged = 0
        for outer, layout in (self.tile_m, problem.a), (self.tile_n, problem.b):
            lines, length = (outer, self.tile_k) if layout.k_contiguous else (self.tile_k, outer)
            staged += lines * (length + _STAGE_PADDING) * problem.dtype.itemsize
        if staged > device.max_threadgroup_bytes:
            return (
                f"needs {staged} bytes of threadgroup memory, over {device.max_threadgroup_bytes}"
            )
        return None


Config = SimdgroupConfig

SHORT_16 = SimdgroupConfig(16, 64, 16, 1, 2)
SHORT_32 = SimdgroupConfig(32, 64, 16, 1, 2)
SMALL = SimdgroupConfig(32, 32, 32, 2, 2)
TINY = SimdgroupConfig(16, 16, 32, 1, 1)
NARROW = SimdgroupConfig(64, 32, 32, 2, 2)
SQUARE = SimdgroupConfig(64, 64, 16, 2, 2)
SQUARE_TWO_SIMDGROUPS = SimdgroupConfig(64, 64, 16, 1, 2)

CONFIGS: tuple[Config, ...] = (
    SQUARE,
    NARROW,
    SQUARE_TWO_SIMDGROUPS,
    SHORT_32,
    SMALL,
    SHORT_16,
    TINY,
    SimdgroupConfig(64, 64, 32, 2, 2, prefetch=True),
    SimdgroupConfig(128, 64, 32, 2, 2, prefetch=True),
)
