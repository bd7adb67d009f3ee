"""A convolution is ranked as the GEMM that it amounts to, with tiles and heuristics of its own."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mps_ops.families.conv import heuristics, kernel_sets, shapes, tiles, work
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.configs import DepthwiseConfig, WinogradConfig
from mps_ops.families.conv.problem import ConvPass, ConvProblem, ConvShape, WindowAxis
from mps_ops.families.conv.workload import ConvWorkload
from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.families.gemm.family import GemmFamily
from mps_ops.families.gemm.heuristics import Choice
from mps_ops.registry.cost import Work
from mps_ops.registry.family import BenchmarkShape, Call
from mps_ops.registry.workload import Workload
from mps_ops.runtime.device import Device


class ConvFamily(GemmFamily[ConvProblem]):
    """A 1 x 1 convolution that gathers nothing is a plain GEMM, and is treated as one."""

    name = "conv"
    sources = ("conv/*.metal", *GemmFamily.sources, "copy.metal", "transpose.metal", "sum.metal")
    problem_type = ConvProblem
    self_tests = kernel_sets.KERNEL_SETS
    benchmark_shapes = shapes.BENCHMARK_SHAPES
    shape_example = "8x64x56x56,o128,k3,s2,p1"
    incidental = GemmFamily.incidental + r"| (?!1x1 )\d+x\d+| (stride|dilation)\S+"
    untuned_tiles = frozenset(tiles.UNTUNED_TILES)
    split_limit = 256  # a weight's gradient sums over far more terms than MLX's GEMMs do

    def tiles(self, problem: ConvProblem) -> Sequence[GemmConfig]:
        return tiles.TILES if problem.gathers else super().tiles(problem)

    def preferred_tiles(self, problem: ConvProblem, device: Device) -> Iterator[Choice]:
        own = heuristics.preferred_tiles if problem.gathers else super().preferred_tiles
        return own(problem, device)

    def work(self, problem: ConvProblem, tile: GemmConfig, device: Device) -> list[Work]:
        if isinstance(tile, DepthwiseConfig):
            return work.depthwise(problem, tile, device)
        if isinstance(tile, WinogradConfig):
            return work.winograd(problem, tile, device)
        return [work.implicit(problem, tile, device)]

    def workload(self, problem: ConvProblem) -> Workload:
        return ConvWorkload(problem)

    def aten_may_be_faster(self, problem: ConvProblem, device: Device) -> bool:
        own = heuristics.aten_may_be_faster if problem.gathers else super().aten_may_be_faster
        return own(problem, device)

    def suits_matrix_units(self, problem: ConvProblem) -> bool:
        own = heuristics.gains_from_matrix_units if problem.gathers else super().suits_matrix_units
        return own(problem)

    def large_calls(self, dtype: torch.dtype, unit: int, scale: int) -> Iterator[Call]:
        """All three passes in BHWC, with a window and without."""
        blank: Any = {"dtype": dtype, "device": "meta", "memory_format": torch.channels_last}
        for taps, role in itertools.product((3, 1), ConvPass):
            axis = WindowAxis(max(unit // 8, 2), taps, before=taps // 2, after=taps // 2)
            shape = ConvShape((2 if taps > 1 else 16) * scale, unit * scale, unit, 1, axis, axis)
            source, other = (torch.empty(shape.of(name), **blank) for name in role.operands)
            call = ConvArgs.on(role, shape, source, other)._replace(channels_last=True)
            yield f"_conv_{role}", *call[1:]

    def parse_shape(self, text: str) -> BenchmarkShape | None:
        is_another_familys = re.search(r",(kv|q|nf4)", text) or "," not in text
        return None if is_another_familys else shapes.for_benchmarks(text, text)
