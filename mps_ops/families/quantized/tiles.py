"""Lists the tiles for packed weights, and guesses the best. None is measured on an Apple GPU."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from mps_ops.families.gemm import tiles
from mps_ops.families.gemm.configs import GemmConfig, MppConfig, SimdgroupConfig, ThinConfig
from mps_ops.families.gemm.heuristics import (
    FAMILY_WITH_MATRIX_UNITS,
    SIMDGROUPS_TO_FILL_A_CORE,
    Choice,
    shrunk,
)
from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.families.quantized.geometry import QuantizedProblem
from mps_ops.runtime.device import Device
from mps_ops.runtime.integers import cdiv, power_of_two

Thin = TypeVar("Thin", bound=ThinConfig)

_LEAST_RUN_OF_A_THIN_LANE = 8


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

# Each of these lists has ever more simdgroups for the same outputs.
_GEMV_LADDERS = {
    1: (
        GEMV_SHALLOW,
        GEMV_DEEP,
        PackedGemvConfig(1, 4, 2, 1, 32),
        PackedGemvConfig(1, 4, 4, 1, 32),
    ),
    2: (GEMV_2, PackedGemvConfig(2, 8, 4, 2, 32)),
    4: (GEMV_4, PackedGemvConfig(4, 8, 4, 2, 16)),
}
_THIN_LADDERS = {
    8: tuple(ThinConfig(8, 16, simdgroups) for simdgroups in (4, 8, 16)),
    16: tuple(ThinConfig(16, 16, simdgroups) for simdgroups in (4, 8)),
}
THIN_8, THIN_16 = (ladder[0] for ladder in _THIN_LADDERS.values())

GEMV_TILES = (
    *itertools.chain(*_GEMV_LADDERS.values()),
    PackedGemvConfig(1, 8, 2, 2, 32),
    PackedGemvConfig(1, 8, 4, 2, 16),
    PackedGemvConfig(1, 4, 4, 1, 16),
)
THIN_TILES = (*itertools.chain(*_THIN_LADDERS.values()), ThinConfig(8, 32, 4))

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


def preferred_tiles(problem: QuantizedProblem, device: Device) -> Iterator[Choice]:
    if problem.m <= THIN_16.tile_m and not problem.transposed:
        yield _few_rows_tile(problem, device)
    is_short = problem.m <= tiles.SMALL.tile_m
    if device.family >= FAMILY_WITH_MATRIX_UNITS:
        yield MPP_SHORT if is_short else MPP_SQUARE, "staged for MPP, as in ggml"
    if is_short:
        yield tiles.SMALL, "MLX's tile for packed weights"
    else:
        rule = tiles.NARROW, "twice the rows of MLX's tile, for each weight that it dequantizes"
        yield shrunk(rule, [tiles.SMALL], problem, device)


def _few_rows_tile(problem: QuantizedProblem, device: Device) -> Choice:
    if problem.m <= GEMV_4.tile_m:
        reason = "four outputs for each lane, as in MLX; a simdgroup matrix would multiply 8 rows"
        return gemv_tile(problem.m, problem.n, problem.k, device), reason
    ladder = _THIN_LADDERS[max(power_of_two(problem.m), THIN_8.tile_m)]
    fitting = [tile for tile in ladder if tile.threads * _LEAST_RUN_OF_A_THIN_LANE <= problem.k]
    tile = _first_to_fill(fitting or ladder[:1], problem.n, device)
    return tile, "few rows use each weight, so nothing is staged"


def gemv_tile(m: int, n: int, k: int, device: Device) -> PackedGemvConfig:
    ladder = _GEMV_LADDERS[power_of_two(m)]
    fitting = [tile for tile in ladder if tile.step <= k] or ladder[:1]
    # A single simdgroup is only for a K that cannot feed four.
    return _first_to_fill([x for x in fitting if x != GEMV_SHALLOW] or fitting, n, device)


def _first_to_fill(ladder: Sequence[Thin], n: int, device: Device) -> Thin:
    """A narrower tile fills the cores as split-K would, and needs no second launch."""
    wanted = SIMDGROUPS_TO_FILL_A_CORE // 2 * device.cores
    filling = (tile for tile in ladder if cdiv(n, tile.tile_n) * tile.threads // 32 >= wanted)
    return next(filling, ladder[-1])
