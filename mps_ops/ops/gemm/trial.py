"""The trial that every GEMM kernel shares."""

from collections.abc import Callable

import torch

from mps_ops.ops.activations import ACTIVATIONS
from mps_ops.ops.gemm.geometry import VECTOR_BYTES, Epilogue, Gemm
from mps_ops.ops.samples import fenced_sample
from mps_ops.registry.problems import GemmProblem, OperandLayout
from mps_ops.runtime.plan import Plan, Trial
from mps_ops.runtime.spec import Spec


def gemm_trial(
    problem: GemmProblem,
    epilogue: Epilogue,
    launch: Callable[[Plan, Gemm], None],
    generator: torch.Generator,
) -> Trial:
    batch, m, n, k, dtype = problem.batch, problem.m, problem.n, problem.k, problem.dtype

    def operand(outer: int, layout: OperandLayout, scale: float) -> torch.Tensor:
        fence = VECTOR_BYTES // dtype.itemsize if layout.vectorized else 1
        shape = (batch, outer, k) if layout.k_contiguous else (batch, k, outer)
        sample = fenced_sample(shape, dtype, generator, scale=scale, fence=fence)
        return sample if layout.k_contiguous else sample.mT

    inputs = {"a": operand(m, problem.a, 1), "b": operand(n, problem.b, k**-0.5).mT}
    expected = inputs["a"].double() @ inputs["b"].double()
    for name, present, shape in (
        ("bias", epilogue.has_bias, (n,) if epilogue.bias_is_row else (m, n)),
        ("residual", epilogue.has_residual, (batch, m, n)),
    ):
        if present:
            inputs[name] = fenced_sample(shape, dtype, generator)
            expected = expected + inputs[name].double()

    results = {"out": ACTIVATIONS[epilogue.activation].apply(expected)}
    if epilogue.keeps_preactivation:
        results["preactivation"] = expected

    def plan_trial(plan: Plan, *specs: Spec) -> list[Spec]:
        outputs = {name: plan.allocate((batch, m, n), dtype) for name in results}
        operands = dict(zip(inputs, specs, strict=True))
        launch(plan, Gemm(**operands, **outputs, activation=epilogue.activation))
        return list(outputs.values())

    return Trial(list(inputs.values()), plan_trial, list(results.values()))


def ragged(size: int, *, in_vectors: bool) -> int:
    """A little more than `size`: odd, unless 16-byte loads must run along it."""
    return size + (8 if in_vectors else 3)
