"""Ranks the tiles and schedules for a GEMM. Convolution builds on this."""

import functools
import itertools
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, TypeVar

import torch

from mps_ops.families.gemm import heuristics, kernel_sets, shapes, tiles
from mps_ops.families.gemm.configs import GemmConfig, MppConfig
from mps_ops.families.gemm.heuristics import Choice
from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.families.gemm.schedules import Schedules
from mps_ops.families.gemm.work import Operand, work_of
from mps_ops.families.gemm.workload import GemmWorkload
from mps_ops.registry.cost import Work
from mps_ops.registry.family import (
    BenchmarkShape,
    Call,
    Config,
    Family,
    KernelSet,
    OnDemand,
    Ranking,
)
from mps_ops.registry.workload import Workload
from mps_ops.runtime.device import Device
from mps_ops.runtime.integers import power_of_two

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
    untuned_tiles: ClassVar[Container[GemmConfig]] = frozenset(tiles.UNTUNED_TILES)
    split_limit = 32  # as in MLX

    def tiles(self, problem: SomeGemm) -> Sequence[GemmConfig]:
        return tiles.TILES

    def preferred_tiles(self, problem: SomeGemm, device: Device) -> Iterator[Choice]:
        return heuristics.preferred_tiles(problem, device)

    def work(self, problem: SomeGemm, tile: GemmConfig, device: Device) -> list[Work]:
        """Describes the launches with K whole. The first is the one that multiplies."""
        return [work_of(problem, tile, (Operand(problem.a), Operand(problem.b)), device.rates)]

    def rank(self, problem: SomeGemm, device: Device) -> Ranking:
        def why_not(tile: GemmConfig) -> str | None:
            return tile.rejection(problem, device) or tile.mismatch(problem)

        reasons = {tile: why_not(tile) for tile in self.tiles(problem)}
        legal = [tile for tile, reason in reasons.items() if not reason]
        work = functools.partial(self.work, problem, device=device)
        schedules = Schedules(problem, work, device, self.split_limit)
        # No peer names a tile for a GPU that is not Apple's.
        rules = () if device.foreign_rates else self.preferred_tiles(problem, device)
        untuned = [tile for tile in legal if tile in self.untuned_tiles]
        choices = (schedules.improved(*rule, untuned) for rule in rules if not why_not(rule[0]))
        first, why = next(choices, (None, "the fastest by estimate"))
        preferred = itertools.chain([first] if first else [], (config for config, _ in choices))
        rejections: dict[Config, str] = {tile: reason for tile, reason in reasons.items() if reason}
        return Ranking(OnDemand(itertools.chain(preferred, schedules.all(legal))), why, rejections)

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
