"""Split-K: one launch leaves a float32 sum for each slice of k, and a second adds them in order."""

import math
from dataclasses import dataclass, replace

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.ops.gemm.epilogue import assemble_with, name_suffix
from mps_ops.ops.gemm.geometry import Gemm, Matrices, MatrixStrides
from mps_ops.ops.gemm.kernels import GemmKernel
from mps_ops.ops.gemm.trial import gemm_trial
from mps_ops.registry.configs import Config
from mps_ops.registry.problems import Epilogue, GemmProblem, OperandLayout
from mps_ops.registry.ranking import most_splits
from mps_ops.runtime.plan import Kernel, Plan, Trial
from mps_ops.runtime.spec import Spec

_THREADS = 128
_SLICE_MULTIPLE = 64  # keeps vector loads aligned, and every slice but the last in whole tiles


@dataclass(frozen=True)
class JoinKernel(Kernel):
    dtype: torch.dtype
    epilogue: Epilogue

    @classmethod
    def of(cls, dtype: torch.dtype, epilogue: Epilogue) -> "JoinKernel":
        return cls(dtype, epilogue._replace(addends_in_pairs=False))

    @property
    def name(self) -> str:
        return f"gemm_join_{METAL_TYPES[self.dtype]}{name_suffix(self.epilogue)}"

    @property
    def source(self) -> str:
        return assemble_with(
            self.epilogue, self.dtype, "gemm/join.metal", KERNEL_NAME=self.name, THREADS=_THREADS
        )

    def launch(self, plan: Plan, gemm: Gemm, slices: Spec, config: Config | None = None) -> None:
        """`slices` is dense: (slices, batch, m, n)."""
        count, batch, m, n = slices.shape
        batch_strides = _dense_batch_strides(gemm.matrices.batch_sizes, m * n)
        matrices = gemm.matrices._replace(k=count, a=MatrixStrides(n, batch * m * n, batch_strides))
        plan.launch(
            self,
            [slices, *gemm.epilogue_buffers],
            matrices.pack(),
            groups=(-(-m * n // _THREADS), 1, matrices.batch),
            group_size=_THREADS,
            config=config,
        )

    def trial(self, generator: torch.Generator) -> Trial:
        layout = OperandLayout(k_contiguous=True, vectorized=False)
        problem = GemmProblem(7, 37, 3, 2, self.dtype, layout, layout, self.epilogue)
        return gemm_trial(
            problem, lambda plan, gemm: self.launch(plan, gemm, gemm.a), generator, as_slices=True
        )


def depth_of_slices(problem: GemmProblem, config: Config) -> int | None:
    """None if the product stays whole."""
    splits = min(config.splits, most_splits(problem))
    if splits < 2:
        return None
    depth = -(-problem.k // (splits * _SLICE_MULTIPLE)) * _SLICE_MULTIPLE
    return depth if depth < problem.k else None


def split_kernels(problem: GemmProblem, config: Config) -> tuple[GemmKernel, JoinKernel]:
    partial = replace(problem, epilogue=Epilogue(is_partial=True))
    return GemmKernel.for_problem(config, partial), JoinKernel.of(problem.dtype, problem.epilogue)


def launch_split(plan: Plan, gemm: Gemm, config: Config, depth: int) -> None:
    m, n, k, batch_sizes, a, b, *_ = gemm.matrices
    count = -(-k // depth)
    slices = plan.allocate((count, gemm.matrices.batch, m, n), torch.float32)
    sliced = Matrices(
        m,
        n,
        k=depth,
        batch_sizes=(*batch_sizes, count),
        a=a._replace(batch=(*a.batch, depth * a.column)),
        b=b._replace(batch=(*b.batch, depth * b.row)),
        out=MatrixStrides(n, 1, _dense_batch_strides((*batch_sizes, count), m * n)),
        last_k=k - (count - 1) * depth,
        last_slice=(count - 1) * gemm.matrices.batch,
    )
    multiply, join = split_kernels(gemm.problem, config)
    multiply.launch(plan, Gemm(sliced, gemm.a, gemm.b, slices), config, gemm.problem.flops)
    join.launch(plan, gemm, slices, config)


def _dense_batch_strides(sizes: tuple[int, ...], innermost: int) -> tuple[int, ...]:
    return tuple(innermost * math.prod(sizes[:axis]) for axis in range(len(sizes)))
