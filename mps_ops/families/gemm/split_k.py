"""In split-K, one launch sums each slice of K in float32, and a second adds them in order."""

import math
from dataclasses import dataclass, replace

import torch

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.gemm.configs import GemmConfig
from mps_ops.families.gemm.epilogue import assemble_with, name_suffix
from mps_ops.families.gemm.geometry import Gemm, Matrices, MatrixStrides
from mps_ops.families.gemm.kernels import GemmKernel
from mps_ops.families.gemm.problem import Epilogue, GemmProblem, OperandLayout
from mps_ops.families.gemm.self_test import gemm_self_test
from mps_ops.runtime.integers import cdiv, round_up
from mps_ops.runtime.plan import Kernel, Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta

SCRATCH_LIMIT = 64_000_000  # bytes, for the partial sums

_REDUCE_FILE = "gemm/split_k_reduce.metal"
_THREADS = 128
_K_ALIGNMENT = 64  # keeps vector loads aligned, and every slice but the last in whole tiles


@dataclass(frozen=True)
class SplitKReduceKernel(Kernel):
    dtype: torch.dtype
    epilogue: Epilogue

    @classmethod
    def of(cls, dtype: torch.dtype, epilogue: Epilogue) -> "SplitKReduceKernel":
        return cls(dtype, epilogue._replace(paired_loads=0))

    @property
    def name(self) -> str:
        return f"gemm_split_k_reduce_{METAL_TYPES[self.dtype]}{name_suffix(self.epilogue)}"

    @property
    def source(self) -> str:
        return assemble_with(
            self.epilogue, self.dtype, _REDUCE_FILE, KERNEL_NAME=self.name, THREADS=_THREADS
        )

    def launch(
        self, plan: Plan, gemm: Gemm, slices: TensorMeta, config: GemmConfig | None = None
    ) -> None:
        """Reduces `slices`, which is dense and of shape (slices, batch, m, n)."""
        count, batch, m, n = slices.shape
        batch_strides = _dense_batch_strides(gemm.matrices.batch_sizes, m * n)
        matrices = gemm.matrices._replace(k=count, a=MatrixStrides(n, batch * m * n, batch_strides))
        plan.launch(
            self,
            [slices, *gemm.output_buffers],
            matrices.pack(),
            groups=(cdiv(m * n, _THREADS), 1, matrices.batch),
            group_size=_THREADS,
            config=config,
        )

    def self_test(self, generator: torch.Generator) -> SelfTest:
        layout = OperandLayout(k_contiguous=True, vectorized=False)
        problem = GemmProblem(7, 37, 3, 2, self.dtype, layout, layout, self.epilogue)
        return gemm_self_test(
            problem, lambda plan, gemm: self.launch(plan, gemm, gemm.a), generator, as_slices=True
        )


def max_splits(problem: GemmProblem) -> int:
    return SCRATCH_LIMIT // max(4 * problem.batch * problem.m * problem.n, 1)


def split_k_length(problem: GemmProblem, config: GemmConfig) -> int | None:
    """Returns each slice's length along K, or None for no split."""
    splits = min(config.splits, max_splits(problem))
    if splits < 2:
        return None
    length = round_up(cdiv(problem.k, splits), _K_ALIGNMENT)
    return length if length < problem.k else None


def split_kernels(
    problem: GemmProblem, config: GemmConfig, kernel_type: type[GemmKernel]
) -> tuple[GemmKernel, SplitKReduceKernel]:
    partial = replace(problem, epilogue=Epilogue(widens=True))
    reduce = SplitKReduceKernel.of(problem.dtype, problem.epilogue)
    return kernel_type.for_problem(config, partial), reduce


def launch_split(
    plan: Plan, gemm: Gemm, config: GemmConfig, depth: int, kernel_type: type[GemmKernel]
) -> None:
    m, n, k, batch_sizes, a, b, *_ = gemm.matrices
    count = cdiv(k, depth)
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
    multiply, reduce = split_kernels(gemm.problem, config, kernel_type)
    partial = replace(gemm, matrices=sliced, out=slices, epilogue=None)
    multiply.launch(plan, partial, config, gemm.problem.flops)
    reduce.launch(plan, gemm, slices, config)


def _dense_batch_strides(sizes: tuple[int, ...], innermost: int) -> tuple[int, ...]:
    return tuple(innermost * math.prod(sizes[:axis]) for axis in range(len(sizes)))
