"""A convolution is ranked as the GEMM that it amounts to, with tiles and heuristics of its own."""

from collections.abc import Iterator, Sequence

from mps_ops.families.conv import heuristics, kernel_sets, shapes, tiles
from mps_ops.families.conv.problem import ConvPass, ConvProblem
from mps_ops.families.conv.workload import ConvWorkload
from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.families.gemm.family import GemmFamily
from mps_ops.families.gemm.heuristics import Choice
from mps_ops.registry.family import BenchmarkShape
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
    split_limit = 256  # a weight's gradient sums over far more terms than MLX's GEMMs do

    def tiles(self, problem: ConvProblem) -> Sequence[GemmConfig]:
        return tiles.TILES if problem.gathers else super().tiles(problem)

    def preferred_tiles(self, problem: ConvProblem, device: Device) -> Iterator[Choice]:
        own = heuristics.preferred_tiles if problem.gathers else super().preferred_tiles
        return own(problem, device)

    def splits_by_default(self, problem: ConvProblem) -> bool:
        return problem.role is ConvPass.WEIGHT_GRAD  # the others are one launch, as in MLX

    def workload(self, problem: ConvProblem) -> Workload:
        return ConvWorkload(problem)

    def aten_may_be_faster(self, problem: ConvProblem, device: Device) -> bool:
        own = heuristics.aten_may_be_faster if problem.gathers else super().aten_may_be_faster
        return own(problem, device)

    def suits_matrix_units(self, problem: ConvProblem) -> bool:
        own = heuristics.gains_from_matrix_units if problem.gathers else super().suits_matrix_units
        return own(problem)

    def parse_shape(self, text: str) -> BenchmarkShape | None:
        return shapes.for_benchmarks(text, text) if "," in text else None
