"""Builds sample operands for a GEMM, and the self-test that every GEMM kernel shares."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mps_ops.families.gemm.epilogue_binding import EpilogueBinding, epilogue_self_test
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.problem import VECTOR_BYTES, GemmProblem, OperandLayout
from mps_ops.families.samples import fenced_sample
from mps_ops.runtime.plan import Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta


def sample_operands(
    problem: GemmProblem, generator: torch.Generator, *, fenced: bool = True
) -> dict[str, Tensor]:
    """Returns a and b, scaled so that the results are of order 1."""
    batch, m, n, k, dtype = problem.batch, problem.m, problem.n, problem.k, problem.dtype
    a = sample_operand((batch, m, k), dtype, problem.a, generator, fenced=fenced)
    b = sample_operand((batch, n, k), dtype, problem.b, generator, scale=k**-0.5, fenced=fenced)
    return {"a": a, "b": b.mT}


def sample_operand(
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    layout: OperandLayout,
    generator: torch.Generator,
    *,
    scale: float = 1.0,
    fenced: bool = True,
) -> Tensor:
    """The shape is (batch, outer, k)."""
    batch, outer, k = shape
    fence = VECTOR_BYTES // dtype.itemsize * fenced if layout.vectorized else 1
    stored = shape if layout.k_contiguous else (batch, k, outer)
    sample = fenced_sample(stored, dtype, generator, scale=scale, fence=fence)
    return sample if layout.k_contiguous else sample.mT


def gemm_self_test(
    problem: GemmProblem,
    launch: Callable[[Plan, Gemm], None],
    generator: torch.Generator,
    *,
    as_slices: bool = False,
) -> SelfTest:
    """Builds the self-test. With `as_slices`, operand a holds split-K's partial sums."""
    epilogue = problem.epilogue
    inputs = sample_operands(problem, generator)
    a, b = inputs["a"].double(), inputs["b"].double()
    slices = [torch.einsum("bmk,bkn->kbmn", a, b).float().contiguous()] if as_slices else []

    def plan_gemm(
        plan: Plan, metas: Sequence[TensorMeta], out: TensorMeta, fused: EpilogueBinding | None
    ) -> None:
        launch(plan, replace(Gemm.of(metas[-2], metas[-1], out, fused=fused), a=metas[0]))

    operands, dtype = [*slices, *inputs.values()], epilogue.result_dtype(problem.dtype)
    return epilogue_self_test(operands, a @ b, dtype, epilogue.program, plan_gemm, generator)


def ragged(size: int, *, in_vectors: bool) -> int:
    """Returns a little more than `size`. It is odd, unless 16-byte loads run along it."""
    return (size + 8) // 8 * 8 if in_vectors else size + 3 - size % 2
