"""Plans implicit GEMM, on simdgroup matrices or MPP, with or without split-K."""

import functools
from dataclasses import dataclass

import torch

from mps_ops.codegen import parameters
from mps_ops.families.conv.geometry import Conv
from mps_ops.families.conv.kernel import ConvKernel, Macros
from mps_ops.families.conv.problem import ConvPass, ConvProblem, ConvShape, WindowAxis
from mps_ops.families.conv.self_test import Sample
from mps_ops.families.conv.sweeps import PARAMS_FILE, Sweeps, sweeps_of
from mps_ops.families.gemm.configs import GemmConfig, MppConfig, SimdgroupConfig
from mps_ops.families.gemm.kernels import tile_macros
from mps_ops.families.gemm.planner import mpp_probe
from mps_ops.families.gemm.problem import Epilogue, OperandLayout
from mps_ops.families.gemm.self_test import ragged
from mps_ops.families.gemm.split_k import split_k_length
from mps_ops.families.loops.copy import dense_copy
from mps_ops.families.loops.sum import sum_slices
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.plan import Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta

_REDUCE_THREADS = 128


@dataclass(frozen=True)
class ImplicitKernel(ConvKernel):
    tile: GemmConfig  # without split-K
    a: OperandLayout
    b: OperandLayout

    def _specialisation(self) -> tuple[str, str, Macros]:
        layouts, macros = tile_macros(self.tile, self.a, self.b)
        if isinstance(self.tile, MppConfig):
            return "mpp", f"{self.tile} {layouts}", {**macros, "TILE_K": self.tile.staged_depth}
        return "simdgroup", f"{self.tile} {layouts}", macros

    def launch(
        self, plan: Plan, conv: Conv, config: GemmConfig, depth: int = 2**31 - 1, slices: int = 1
    ) -> None:
        across = cdiv(conv.columns, config.tile_n)
        for index, sweeps in enumerate(sweeps_of(conv.role, conv.shape)):
            packed = parameters.pack(
                PARAMS_FILE,
                "ConvParams",
                **conv.fields(sweeps),
                blocks_across=parameters.divisor(across),
                slice_depth=depth,
                slice_stride=conv.out.numel,
            )
            tiles = across * cdiv(_rows(conv, sweeps), config.tile_m)
            plan.launch(
                self,
                [conv.source, conv.other, *conv.output_buffers],
                packed,
                groups=(tiles, sweeps.phases * slices, conv.shape.groups),
                group_size=config.threads,
                config=config,
                flops=0 if index else conv.shape.flops,
            )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        """Covers whole and ragged tiles, padding, strides, a dilation and two groups."""
        summed = 24 if self.a.vectorized or (self.b.vectorized and self.b.k_contiguous) else 11
        if isinstance(self.tile, SimdgroupConfig) and self.tile.tile_k > 32:
            summed += 16 * (summed < 24)  # Nine taps of these reach the main loop.
        is_even = self.epilogue.paired_loads or (self.b.vectorized and not self.b.k_contiguous)
        columns = ragged(self.tile.tile_n, in_vectors=bool(is_even))
        channels, filters = (
            (columns, summed) if self.role is ConvPass.TRANSPOSED else (summed, columns)
        )
        window_axes = WindowAxis(9, 3, 2, 1, 1, 1), WindowAxis(8, 3, 1, 2, 1, 2)
        shape = ConvShape(4, 2 * channels, 2 * filters, 2, *window_axes)
        sample = Sample(self.role, shape, self.dtype, self.epilogue, generator)
        return sample.self_test(lambda plan, conv: self.launch(plan, conv, self.tile))


@dataclass(frozen=True)
class SplitKReduceKernel(ConvKernel):
    def _specialisation(self) -> tuple[str, str, Macros]:
        return "split_k_reduce", "split_k_reduce", {"THREADS": _REDUCE_THREADS}

    def launch(
        self, plan: Plan, conv: Conv, slices: TensorMeta, config: GemmConfig | None = None
    ) -> None:
        for sweeps in sweeps_of(conv.role, conv.shape):
            packed = parameters.pack(
                PARAMS_FILE,
                "ConvParams",
                **conv.fields(sweeps),
                blocks_across=parameters.divisor(conv.columns),
                slices=slices.shape[0],
                slice_stride=conv.out.numel,
            )
            across = cdiv(_rows(conv, sweeps) * conv.columns, _REDUCE_THREADS)
            plan.launch(
                self,
                [slices, *conv.output_buffers],
                packed,
                groups=(across, sweeps.phases, conv.shape.groups),
                group_size=_REDUCE_THREADS,
                config=config,
            )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        shape = ConvShape(2, 10, 14, 2, WindowAxis(7, 3, 2), WindowAxis(6, 2))
        sample = Sample(self.role, shape, self.dtype, self.epilogue, generator)
        slices = torch.randn(3, *sample.sums().shape, generator=generator, dtype=torch.float32)
        return sample.self_test(self.launch, slices, sums=slices.double().sum(0))


def _rows(conv: Conv, sweeps: Sweeps) -> int:
    if conv.role is ConvPass.WEIGHT_GRAD:
        return conv.out.numel // conv.shape.filters
    return conv.shape.images * sweeps.down.most_outputs * sweeps.across.most_outputs


def try_implicit(plan: Plan, conv: Conv, problem: ConvProblem, config: GemmConfig) -> bool:
    """Adds the config's launches, or returns False if one of its kernels is disabled."""
    role, dtype, epilogue = problem.role, problem.dtype, problem.epilogue
    if isinstance(config, MppConfig) and not plan.can_use(mpp_probe(dtype)):
        return False
    unpaired = epilogue._replace(paired_loads=0)
    depth = split_k_length(problem, config)
    if depth:
        epilogue = Epilogue(widens=True)
    elif isinstance(config, MppConfig) or problem.n % 2:
        epilogue = unpaired
    kernel = ImplicitKernel(role, dtype, epilogue, config.unscheduled(), problem.a, problem.b)
    reduce = SplitKReduceKernel(role, dtype, unpaired) if depth and unpaired != Epilogue() else None
    if not plan.can_use(kernel) or (reduce and not plan.can_use(reduce)):
        return False

    conv = conv.for_implicit_gemm(functools.partial(dense_copy, plan))
    if not depth:
        kernel.launch(plan, conv, config)
        return True
    partial, slices = conv.into_slices(plan, cdiv(problem.k, depth))
    kernel.launch(plan, partial, config, depth, slices.shape[0])
    if reduce:
        reduce.launch(plan, conv, slices, config)
    else:
        sum_slices(plan, conv.out, slices)
    return True
