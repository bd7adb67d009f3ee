"""Lists the tiles for packed weights, and says which the cost model starts from."""

from collections.abc import Iterator
from dataclasses import dataclass

from mps_ops.families.gemm import tiles
from mps_ops.families.gemm.configs import GemmConfig, MppConfig, SimdgroupConfig, ThinConfig
from mps_ops.families.gemm.heuristics import (
    FAMILY_WITH_MATRIX_UNITS,
    Choice,
)
from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.families.quantized.geometry import QuantizedProblem
from mps_ops.runtime.device import Device


@dataclass(frozen=True)
class PackedGemvConfig(ThinConfig):
    lanes_across: int  # that take different outputs; the rest of a simdgroup lies along K
    run: int  # the weights of one row that a lane takes at a time
    prefetch: bool = False

    label = "gemv"

    def _describe(self) -> str:
        lanes = f"across{self.lanes_across} run{self.run}"
        return f"{super()._describe()} {lanes}{' prefetch' * self.prefetch}"

    @property
    def step(self) -> int:
        return self.threads // self.lanes_across * self.run


@dataclass(frozen=True)
class StagedMppConfig(MppConfig):
    """MPP reads only the staged tiles, and so takes any operands."""

    def threadgroup_bytes(self, problem: GemmProblem) -> int:
        return (self.tile_m + self.tile_n) * self.staged_depth * problem.dtype.itemsize

    def mismatch(self, problem: GemmProblem) -> str | None:
        return None


GEMV_DEEP = PackedGemvConfig(1, 16, 4, 4, 32)
GEMV_SHALLOW = PackedGemvConfig(1, 16, 1, 4, 32)
GEMV_2 = PackedGemvConfig(2, 16, 4, 4, 16)
GEMV_4 = PackedGemvConfig(4, 16, 4, 4, 16)

THIN_8, THIN_16 = ThinConfig(8, 16, 4), ThinConfig(16, 16, 4)

# These have more simdgroups for the same outputs, and so fill the cores with no second launch.
_NARROW_GEMV_TILES = (
    PackedGemvConfig(1, 4, 2, 1, 32),
    PackedGemvConfig(1, 4, 4, 1, 32),
    PackedGemvConfig(2, 8, 4, 2, 32),
    PackedGemvConfig(4, 8, 4, 2, 16),
)
UNTUNED_GEMV_TILES = (GEMV_SHALLOW, GEMV_DEEP, GEMV_2, GEMV_4, *_NARROW_GEMV_TILES)
GEMV_TILES = (
    *UNTUNED_GEMV_TILES,
    PackedGemvConfig(1, 8, 2, 2, 32),
    PackedGemvConfig(1, 8, 4, 2, 16),
    PackedGemvConfig(1, 4, 4, 1, 16),
)
_UNTUNED_THIN_TILES = (
    THIN_8,
    THIN_16,
    ThinConfig(8, 16, 8),
    ThinConfig(8, 16, 16),
    ThinConfig(16, 16, 8),
)
THIN_TILES = (*_UNTUNED_THIN_TILES, ThinConfig(8, 32, 4))

SIMDGROUP_TILES = (
    tiles.NARROW,
    tiles.SMALL,
    tiles.SQUARE,
    SimdgroupConfig(16, 32, 64, 2, 2, prefetch=True),
    SimdgroupConfig(64, 64, 32, 2, 2, prefetch=True),
    SimdgroupConfig(128, 64, 16, 2, 2, prefetch=True),
    SimdgroupConfig(128, 64, 32, 2, 2, prefetch=True),
    SimdgroupConfig(128, 64, 64, 2, 2, prefetch=True),
)

MPP_SQUARE = StagedMppConfig(64, 64, 4)
MPP_SHORT = StagedMppConfig(32, 64, 4)
MPP_TILES = (MPP_SQUARE, MPP_SHORT, StagedMppConfig(128, 64, 4))

TILED: tuple[GemmConfig, ...] = (*SIMDGROUP_TILES, *MPP_TILES)  # only these take the transpose
TILES: tuple[GemmConfig, ...] = (*GEMV_TILES, *THIN_TILES, *TILED)
UNTUNED_TILES = (*UNTUNED_GEMV_TILES, *_UNTUNED_THIN_TILES, tiles.NARROW, tiles.SMALL, *MPP_TILES)


def preferred_tiles(problem: QuantizedProblem, device: Device) -> Iterator[Choice]:
    if problem.m <= GEMV_4.tile_m and not problem.transposed:
        reason = "four outputs for each lane, as in MLX; a simdgroup matrix would multiply 8 rows"
        yield gemv_tile(problem.m), reason
    elif problem.m <= THIN_16.tile_m and not problem.transposed:
        tile = THIN_8 if problem.m <= THIN_8.tile_m else THIN_16
        yield tile, "few rows use each weight, so nothing is staged"
    is_short = problem.m <= tiles.SMALL.tile_m
    if device.family >= FAMILY_WITH_MATRIX_UNITS:
        yield MPP_SHORT if is_short else MPP_SQUARE, "staged for MPP, as in ggml"
    if is_short:
        yield tiles.SMALL, "MLX's tile for packed weights"
    else:
        yield tiles.NARROW, "twice the rows of MLX's tile, for each weight that it dequantizes"


def gemv_tile(rows: int) -> PackedGemvConfig:
    return next(tile for tile in (GEMV_DEEP, GEMV_2, GEMV_4) if rows <= tile.tile_m)
