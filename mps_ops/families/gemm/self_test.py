"""Sample operands for a GEMM problem, and the self-test that every GEMM kernel makes of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mps_ops.families.activations import ACTIVATIONS
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding, epilogue_self_test
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.problem import VECTOR_BYTES, GemmProblem, OperandLayout
from mps_ops.families.samples import fenced_sample
from mps_ops.runtime.plan import Plan, SelfTest
from mps_ops.runtime.tensor_meta import TensorMeta


def sample_operands(
    problem: GemmProblem, generator: torch.Generator, *, fenced: bool = True
) -> dict[str, Tensor]:
    """Named as in Gemm, and scaled for results of order 1."""
    batch, m, n, k, dtype = problem.batch, problem.m, problem.n, problem.k, problem.dtype

    def operand(outer: int, layout: OperandLayout, scale: float) -> Tensor:
        fence = VECTOR_BYTES // dtype.itemsize * fenced if layout.vectorized else 1
        shape = (batch, outer, k) if layout.k_contiguous else (batch, k, outer)
        sample = fenced_sample(shape, dtype, generator, scale=scale, fence=fence)
        return sample if layout.k_contiguous else sample.mT

    operands = {"a": operand(m, problem.a, 1), "b": operand(n, problem.b, k**-0.5).mT}
    margin = 2 * fenced if problem.epilogue.addends_in_pairs else 1
    if problem.epilogue.has_bias:
        shape = (n,) if problem.epilogue.bias_is_row else (m, n)
        operands["bias"] = fenced_sample(shape, dtype, generator, fence=margin)
    if problem.epilogue.has_residual:
        operands["residual"] = fenced_sample((batch, m, n), dtype, generator, fence=margin)
    return operands


def gemm_self_test(
    problem: GemmProblem,
    launch: Callable[[Plan, Gemm], None],
    generator: torch.Generator,
    *,
    as_slices: bool = False,
) -> SelfTest:
    """With `as_slices`, operand a is what split-K's first launch would leave."""
    epilogue = problem.epilogue
    inputs = sample_operands(problem, generator)
    a, b = inputs["a"].double(), inputs["b"].double()
    expected = sum((inputs[name].double() for name in inputs.keys() - {"a", "b"}), a @ b)
    results = {"out": ACTIVATIONS[epilogue.activation].apply(expected)}
    if epilogue.keeps_preactivation:
        results["preactivation"] = expected
    slices = [torch.einsum("bmk,bkn->kbmn", a, b).float().contiguous()] if as_slices else []

    dtype = epilogue.result_dtype(problem.dtype)

    def plan_product(
        plan: Plan,
        metas: Sequence[TensorMeta],
        outputs: Sequence[TensorMeta],
        fused: EpilogueBinding | None,
    ) -> None:
        named = dict(zip([*inputs, *results], [*metas[len(slices) :], *outputs], strict=True))
        launch(
            plan, replace(Gemm.of(**named, activation=epilogue.activation, fused=fused), a=metas[0])
        )

    operands = [*slices, *inputs.values()]
    return epilogue_self_test(
        operands, list(results.values()), dtype, epilogue.program, plan_product, generator
    )


def ragged(size: int, *, in_vectors: bool) -> int:
    """A little more than `size`: odd, unless 16-byte loads must run along it."""
    return (size + 8) // 8 * 8 if in_vectors else size + 3 - size % 2
