"""Gives each tile the splits of K that are worth trying, and orders them by the cost model."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.families.gemm.heuristics import Choice
from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.families.gemm.split_k import split_k_length
from mps_ops.registry.cost import Estimator, Work, summing
from mps_ops.runtime.device import Device
from mps_ops.runtime.integers import cdiv


class Schedules:
    """No rule swizzles: MLX does not on simdgroups, and it slowed metalBLAS on MPP."""

    def __init__(
        self,
        problem: GemmProblem,
        work_of: Callable[[GemmConfig], Sequence[Work]],
        device: Device,
        most_splits: int,
    ) -> None:
        self._problem, self._device, self._most_splits = problem, device, most_splits
        self._whole_work = functools.cache(work_of)
        self._estimator = Estimator(self._work, device)

    def improved(self, rule: GemmConfig, reason: str, tiles: Iterable[GemmConfig]) -> Choice:
        alike = [rule, *(tile for tile in tiles if tile != rule and tile.may_replace(rule))]
        return self._estimator.improved(rule, reason, (x for y in alike for x in self._splits(y)))

    def all(self, tiles: Sequence[GemmConfig]) -> Iterator[GemmConfig]:
        yield from self._estimator.in_order(map(self._splits, tiles))
        for tile in tiles if not self._problem.gathers else ():
            fills_the_cores = tile.tile_count(self._problem) >= 4 * self._device.cores
            if tile.can_swizzle and fills_the_cores and self._problem.m >= 4 * tile.tile_m:
                yield replace(tile, swizzle=4)

    def _splits(self, tile: GemmConfig) -> Iterator[GemmConfig]:
        yield tile
        most = self._most_splits if tile.can_split else 1
        lengths: set[int | None] = {None}
        for count in self._whole_work(tile)[0].splits_worth_trying(self._device, most):
            config = replace(tile, splits=count)
            if (length := split_k_length(self._problem, config)) not in lengths:
                lengths.add(length)
                yield config

    def _work(self, config: GemmConfig) -> Sequence[Work]:
        problem = self._problem
        if not (length := split_k_length(problem, config)):
            return self._whole_work(config)
        (whole,), slices = self._whole_work(config.unscheduled()), cdiv(problem.k, length)
        adding = summing(problem.batch * problem.m * problem.n, slices, self._device)
        sliced = whole._replace(
            threadgroups=whole.threadgroups * slices,
            steps=whole.steps * cdiv(length, whole.step_depth) / cdiv(problem.k, whole.step_depth),
            memory_bytes=whole.memory_bytes + adding.memory_bytes,
            shared_bytes=whole.shared_bytes / slices,
        )
        return sliced, adding
