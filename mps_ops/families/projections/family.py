"""Ranks the tiles for projections, and lists their kernels for the checks."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.families.gemm.epilogue import sample_epilogues
from mps_ops.families.gemm.problem import Epilogue
from mps_ops.families.projections.kernels import ProjectionKernel
from mps_ops.families.projections.problem import DENSE_RUN, Norm, ProjectionProblem
from mps_ops.families.projections.workload import ProjectionWorkload
from mps_ops.families.quantized import tiles
from mps_ops.families.quantized.family import sample_formats
from mps_ops.families.quantized.formats import Format
from mps_ops.families.quantized.tiles import PackedGemvConfig
from mps_ops.families.quantized.work import gemv_work
from mps_ops.registry.cost import SETUP, Estimator, Work
from mps_ops.registry.family import Family, KernelSet, Ranking
from mps_ops.runtime.device import Device
from mps_ops.runtime.integers import cdiv, power_of_two
from mps_ops.runtime.plan import Kernel

# As in the dense GEMV, a lane takes four outputs, and a chunk or two of each weight's row.
DENSE_DEEP = PackedGemvConfig(1, 4, 4, 1, DENSE_RUN)
DENSE_SHALLOW = PackedGemvConfig(1, 4, 1, 1, DENSE_RUN)
DENSE_TILES = tuple(
    replace(tile, tile_m=rows)
    for rows in (1, 2, 4)
    for tile in (DENSE_DEEP, DENSE_SHALLOW, PackedGemvConfig(1, 8, 4, 2, DENSE_RUN, prefetch=True))
)


def _tiles_for(format: Format | None) -> Sequence[PackedGemvConfig]:
    return DENSE_TILES if format is None else tiles.GEMV_TILES


def _variants(dtype: torch.dtype) -> Iterator[Kernel]:
    """Varies the tile and the decoder one at a time, under each kind of launch."""
    rms, formats = Norm(1e-2), sample_formats(dtype)
    kinds = [
        (3, None, rms, dtype, Epilogue()),
        (2, "silu", rms._replace(adds_one=True), torch.float32, Epilogue()),
        (1, None, rms._replace(is_centered=True), dtype, sample_epilogues(dtype)[0]),
        (2, None, None, dtype, Epilogue()),
    ]
    cases = [(tile, format) for format in (None, formats[0]) for tile in _tiles_for(format)]
    cases += [(tiles.GEMV_DEEP, format) for format in formats[1:]]
    for (tile, format), kind in itertools.product(cases, kinds):
        yield ProjectionKernel(tile, dtype, format, *kind)


def _work(problem: ProjectionProblem, device: Device, tile: PackedGemvConfig) -> list[Work]:
    """A gated pair shares its threadgroups. Each threadgroup applies the norm again."""
    format, _, activation, norm = problem.projections
    sizes = problem.m, problem.n, problem.k, problem.dtype.itemsize
    work = gemv_work(tile, *sizes, format.bits if format else None, device.rates)
    sides, normed = 2 if activation else 1, tile.tile_m * (norm is not None)
    return [
        work._replace(
            threadgroups=cdiv(work.threadgroups, sides),
            simdgroups=work.simdgroups * sides,
            other_instructions=work.other_instructions + SETUP * normed,
        )
    ]


class ProjectionFamily(Family[ProjectionProblem, PackedGemvConfig]):
    name = "projections"
    sources = ("projections/*.metal",)
    problem_type = ProjectionProblem
    config_type = PackedGemvConfig
    self_tests = (KernelSet("projections", _variants, GemmConfig.unsupported_reason),)

    def rank(self, problem: ProjectionProblem, device: Device) -> Ranking:
        format, rows = problem.projections.format, power_of_two(problem.m)
        estimator = Estimator(functools.partial(_work, problem, device), device)
        legal = [tile for tile in _tiles_for(format) if tile.tile_m == rows]
        legal.sort(key=estimator.seconds)
        if device.foreign_rates:
            return Ranking(legal, "the fastest by estimate", {})
        rule = tiles.gemv_tile(rows) if format else replace(DENSE_DEEP, tile_m=rows)
        rivals = (x for x in legal if (x in tiles.UNTUNED_GEMV_TILES if format else not x.prefetch))
        first, reason = estimator.improved(rule, "the tile of a lone GEMV", rivals)
        return Ranking(list(dict.fromkeys([first, *legal])), reason, {})

    def bucket(self, problem: ProjectionProblem) -> str:
        return str(replace(problem, m=power_of_two(problem.m)))

    def workload(self, problem: ProjectionProblem) -> ProjectionWorkload:
        return ProjectionWorkload(problem)

    def override_mismatch(
        self, problem: ProjectionProblem, config: PackedGemvConfig, device: Device
    ) -> str | None:
        return None if config in _tiles_for(problem.projections.format) else "is for other weights"
