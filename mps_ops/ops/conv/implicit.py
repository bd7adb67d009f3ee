"""Implicit GEMM, on either core, whole or split along k."""

import functools
from dataclasses import dataclass

import torch

from mps_ops.codegen import parameters
from mps_ops.ops.conv.geometry import Conv
from mps_ops.ops.conv.kernel import ConvKernel, Macros
from mps_ops.ops.conv.sweeps import PARAMS_FILE, Sweeps, sweeps_of
from mps_ops.ops.conv.trial import Sample
from mps_ops.ops.copy import dense_copy
from mps_ops.ops.gemm import mpp_probe
from mps_ops.ops.gemm.kernels import tile_macros
from mps_ops.ops.gemm.split import depth_of_slices
from mps_ops.ops.gemm.trial import ragged
from mps_ops.ops.sum import sum_slices
from mps_ops.registry.configs import Config, MppConfig
from mps_ops.registry.conv_problems import ConvProblem, ConvShape, Role, Slide
from mps_ops.registry.problems import Epilogue, OperandLayout
from mps_ops.runtime.plan import Plan, Trial
from mps_ops.runtime.spec import Spec

_JOIN_THREADS = 128


@dataclass(frozen=True)
class ImplicitKernel(ConvKernel):
    tile: Config  # without a schedule
    a: OperandLayout
    b: OperandLayout

    def _specialisation(self) -> tuple[str, str, Macros]:
        layouts, macros = tile_macros(self.tile, self.a, self.b)
        if isinstance(self.tile, MppConfig):
            return "mpp", f"{self.tile} {layouts}", {**macros, "TILE_K": self.tile.staged_depth}
        return "simdgroup", f"{self.tile} {layouts}", macros

    def launch(
        self, plan: Plan, conv: Conv, config: Config, depth: int = 2**31 - 1, slices: int = 1
    ) -> None:
        across = -(-conv.columns // config.tile_n)
        for index, sweeps in enumerate(sweeps_of(conv.role, conv.shape)):
            packed = parameters.pack(
                PARAMS_FILE,
                "ConvParams",
                **conv.fields(sweeps),
                blocks_across=parameters.divisor(across),
                slice_depth=depth,
                slice_stride=conv.out.numel,
            )
            tiles = across * -(-_rows(conv, sweeps) // config.tile_m)
            plan.launch(
                self,
                [conv.source, conv.other, *conv.epilogue_buffers],
                packed,
                groups=(tiles, sweeps.phases * slices, conv.shape.groups),
                group_size=config.threads,
                config=config,
                flops=0 if index else conv.shape.flops,
            )

    def trial(self, generator: torch.Generator) -> Trial:
        """Whole tiles and ragged ones, padding, strides, a dilation and two groups."""
        summed = 24 if self.a.vectorized or (self.b.vectorized and self.b.k_contiguous) else 11
        is_even = self.epilogue.addends_in_pairs or (self.b.vectorized and not self.b.k_contiguous)
        columns = ragged(self.tile.tile_n, in_vectors=is_even)
        channels, filters = (columns, summed) if self.role is Role.TRANSPOSED else (summed, columns)
        slides = Slide(9, 3, 2, 1, 1, 1), Slide(8, 3, 1, 2, 1, 2)
        shape = ConvShape(4, 2 * channels, 2 * filters, 2, *slides)
        sample = Sample(self.role, shape, self.dtype, self.epilogue, generator)
        return sample.trial(lambda plan, conv: self.launch(plan, conv, self.tile))


@dataclass(frozen=True)
class JoinKernel(ConvKernel):
    def _specialisation(self) -> tuple[str, str, Macros]:
        return "join", "join", {"THREADS": _JOIN_THREADS}

    def launch(self, plan: Plan, conv: Conv, slices: Spec, config: Config | None = None) -> None:
        for sweeps in sweeps_of(conv.role, conv.shape):
            packed = parameters.pack(
                PARAMS_FILE,
                "ConvParams",
                **conv.fields(sweeps),
                blocks_across=parameters.divisor(conv.columns),
                slices=slices.shape[0],
                slice_stride=conv.out.numel,
            )
            across = -(-_rows(conv, sweeps) * conv.columns // _JOIN_THREADS)
            plan.launch(
                self,
                [slices, *conv.epilogue_buffers],
                packed,
                groups=(across, sweeps.phases, conv.shape.groups),
                group_size=_JOIN_THREADS,
                config=config,
            )

    def trial(self, generator: torch.Generator) -> Trial:
        shape = ConvShape(2, 10, 14, 2, Slide(7, 3, 2), Slide(6, 2))
        sample = Sample(self.role, shape, self.dtype, self.epilogue, generator)
        slices = torch.randn(3, *sample.sums().shape, generator=generator, dtype=torch.float32)
        return sample.trial(self.launch, slices, sums=slices.double().sum(0))


def _rows(conv: Conv, sweeps: Sweeps) -> int:
    if conv.role is Role.WEIGHT_GRAD:
        return conv.out.numel // conv.shape.filters
    return conv.shape.images * sweeps.down.most_outputs * sweeps.across.most_outputs


def try_implicit(plan: Plan, conv: Conv, problem: ConvProblem, config: Config) -> bool:
    """Adds its launches, unless one of its kernels has been set aside."""
    role, dtype, epilogue = problem.role, problem.dtype, problem.epilogue
    if isinstance(config, MppConfig) and not plan.can_use(mpp_probe(dtype)):
        return False
    one_by_one = epilogue._replace(addends_in_pairs=False)
    depth = depth_of_slices(problem, config)
    if depth:
        epilogue = Epilogue(is_partial=True)
    elif isinstance(config, MppConfig) or problem.n % 2:
        epilogue = one_by_one
    kernel = ImplicitKernel(role, dtype, epilogue, config.unscheduled(), problem.a, problem.b)
    join = JoinKernel(role, dtype, one_by_one) if depth and one_by_one != Epilogue() else None
    if not plan.can_use(kernel) or (join and not plan.can_use(join)):
        return False

    conv = conv.for_implicit_gemm(functools.partial(dense_copy, plan))
    if not depth:
        kernel.launch(plan, conv, config)
        return True
    partial, slices = conv.into_slices(plan, -(-problem.k // depth))
    kernel.launch(plan, partial, config, depth, slices.shape[0])
    if join:
        join.launch(plan, conv, slices, config)
    else:
        sum_slices(plan, conv.out, slices)
    return True
