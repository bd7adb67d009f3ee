"""Ranks the tiles and schedules for a GEMM. Convolution builds on this."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, TypeVar

import torch

from mps_ops.families.gemm import heuristics, kernel_sets, shapes, tiles
from mps_ops.families.gemm.configs import SIMDGROUP_WIDTH, GemmConfig, MppConfig, ThinConfig
from mps_ops.families.gemm.heuristics import Choice
from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.families.gemm.split_k import max_splits
from mps_ops.families.gemm.workload import GemmWorkload
from mps_ops.registry.family import BenchmarkShape, Call, Family, KernelSet, Ranking
from mps_ops.registry.workload import Workload
from mps_ops.runtime.device import Device
from mps_ops.runtime.integers import power_of_two

_MIN_K_PER_SLICE = 256
_MIN_K_FOR_DEFAULT_SPLIT = 2048  # our guess at where a second launch starts to pay

SomeGemm = TypeVar("SomeGemm", bound=GemmProblem)


class GemmFamily(Family[SomeGemm, GemmConfig]):
    name = "gemm"
    sources: ClassVar[Sequence[str]] = ("gemm/*.metal",)
    problem_type: ClassVar[type] = GemmProblem
    config_type = GemmConfig
    self_tests: ClassVar[Sequence[KernelSet]] = kernel_sets.KERNEL_SETS
    benchmark_shapes = shapes.BENCHMARK_SHAPES
    shape_example = "512x768x3072"
    incidental: ClassVar[str] = " plain| fused"
    split_limit = 32  # as in MLX

    def tiles(self, problem: SomeGemm) -> Sequence[GemmConfig]:
        return tiles.TILES

    def preferred_tiles(self, problem: SomeGemm, device: Device) -> Iterator[Choice]:
        return heuristics.preferred_tiles(problem, device)

    def splits_by_default(self, problem: SomeGemm) -> bool:
        return True

    def rank(self, problem: SomeGemm, device: Device) -> Ranking:
        reasons = {
            tile: tile.rejection(problem, device) or tile.mismatch(problem)
            for tile in self.tiles(problem)
        }
        preferred = [
            self._with_default_schedule(tile, reason, problem, device)
            for tile, reason in self.preferred_tiles(problem, device)
            if not reasons.get(tile)
        ]
        legal = (tile for tile, reason in reasons.items() if not reason)
        others = [config for tile in legal for config in self._schedules(tile, problem, device)]
        # Every tile comes once before any comes twice, so the next candidate is another kernel.
        kinds = {type(config) for config, _ in preferred}
        others.sort(key=lambda config: (config != config.unscheduled(), type(config) not in kinds))
        configs = list(dict.fromkeys([*(config for config, _ in preferred), *others]))
        why = preferred[0][1] if preferred else "the first that fits"
        return Ranking(configs, why, {tile: reason for tile, reason in reasons.items() if reason})

    def _with_default_schedule(
        self, tile: GemmConfig, reason: str, problem: SomeGemm, device: Device
    ) -> Choice:
        """Adds split-K where K is long and the tiles are few."""
        # No swizzle: MLX has none on simdgroups, and it slowed metalBLAS on MPP.
        min_depth = (3 if isinstance(tile, MppConfig) else 1) * max(problem.m, problem.n)
        is_deep = problem.k >= max(min_depth, _MIN_K_FOR_DEFAULT_SPLIT)
        splits = self._splits_to_fill(tile, problem, device)
        if splits > 1 and is_deep and self.splits_by_default(problem):
            return replace(tile, splits=splits), f"{reason}; deep and narrow, so split as in MLX"
        return tile, reason

    def _schedules(
        self, tile: GemmConfig, problem: SomeGemm, device: Device
    ) -> Iterator[GemmConfig]:
        yield tile
        full, *parts = (self._splits_to_fill(tile, problem, device, share) for share in (1, 2, 3))
        yield from (replace(tile, splits=count) for count in (full, full // 2, *parts) if count > 1)
        if full == 1 and tile.can_swizzle and not problem.gathers and problem.m >= 4 * tile.tile_m:
            yield replace(tile, swizzle=4)

    def _splits_to_fill(
        self, tile: GemmConfig, problem: SomeGemm, device: Device, share: int = 1
    ) -> int:
        """Returns how many slices fill 1/`share` of each core: a power of two for a whole core."""
        if not tile.can_split:
            return 1
        simdgroups = tile.threads // SIMDGROUP_WIDTH
        launched = max(simdgroups * tile.tile_count(problem), 1)
        room = heuristics.SIMDGROUPS_TO_FILL_A_CORE * device.cores // (share * launched)
        sharing_k = simdgroups if isinstance(tile, ThinConfig) else 1
        by_depth = problem.k // (_MIN_K_PER_SLICE * sharing_k)
        splits = max(min(room, by_depth, self.split_limit, max_splits(problem)), 1)
        return splits if share > 1 else 1 << splits.bit_length() - 1

    def bucket(self, problem: SomeGemm) -> str:
        """Rounds M and the batch to a power of two. A model fixes N and K, so they are finer."""
        words = [
            str(problem.dtype).removeprefix("torch."),
            problem.orientation,
            f"batch<={power_of_two(problem.batch)} M<={power_of_two(problem.m)}",
            f"N<={_half_octave(problem.n)} K<={_half_octave(problem.k)}",
            "aligned" if problem.a.vectorized and problem.b.vectorized else "unaligned",
            "fused" if problem.epilogue.saves_a_launch else "plain",
        ]
        return " ".join(words)

    def workload(self, problem: SomeGemm) -> Workload:
        return GemmWorkload(problem)

    def prefer_aten_until_tuned(
        self, problem: SomeGemm, config: GemmConfig, device: Device
    ) -> str | None:
        if self.aten_may_be_faster(problem, device):
            return "may suit stock better"
        # Only MPP uses the matrix units, and it may be unavailable or unfit for the operands.
        has_units = device.family >= heuristics.FAMILY_WITH_MATRIX_UNITS
        if has_units and not isinstance(config, MppConfig) and self.suits_matrix_units(problem):
            return "would leave idle the matrix units that stock uses"
        return None

    def aten_may_be_faster(self, problem: SomeGemm, device: Device) -> bool:
        return heuristics.aten_may_be_faster(problem) and not self.aten_may_be_wrong(
            problem, device
        )

    def aten_may_be_wrong(self, problem: SomeGemm, device: Device) -> bool:
        return not problem.gathers and device.family < 9 and problem.k >= 32767  # pytorch#195163

    def suits_matrix_units(self, problem: SomeGemm) -> bool:
        return heuristics.gains_from_matrix_units(problem)

    def override_mismatch(
        self, problem: SomeGemm, config: GemmConfig, device: Device
    ) -> str | None:
        if rejection := config.rejection(problem, device):
            raise ValueError(f"the forced config {config} cannot run {problem}: it {rejection}")
        return config.mismatch(problem)

    def config_named(self, name: str, configs: Sequence[GemmConfig]) -> GemmConfig | None:
        """Finds the tile among `configs`, and gives it whatever schedule the name has."""
        pattern = r"(.*?)(?: swizzle(2|4|8|16))?(?: split([1-9]\d{0,2}))?"
        found = re.fullmatch(pattern, name, re.DOTALL)
        assert found is not None
        for config in configs:
            if str(config.unscheduled()) == found[1]:
                return replace(config, swizzle=int(found[2] or 1), splits=int(found[3] or 1))
        return None

    def large_calls(self, dtype: torch.dtype, unit: int, scale: int) -> Iterator[Call]:
        """A linear layer, the gradient of its input, and that of its weight."""
        side = 4 * unit * scale
        square, tall = (torch.empty(n, side, dtype=dtype, device="meta") for n in (side, 8 * unit))
        wide = tall.T.contiguous()
        yield from (
            ("matmul", *pair) for pair in ((square, tall.T), (square, wide), (square.T, wide))
        )

    def parse_shape(self, text: str) -> BenchmarkShape | None:
        if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", text, re.ASCII):
            return None
        return shapes.Shape(text, *map(int, text.split("x"))).for_benchmarks()


def _half_octave(size: int) -> int:
    above = power_of_two(size)
    return 3 * above // 4 if size <= 3 * above // 4 else above
