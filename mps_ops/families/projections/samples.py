"""Makes operands for projections, for self-tests and the tuner."""

import torch
from torch import Tensor

from mps_ops.families.projections.problem import Operands, ProjectionProblem
from mps_ops.families.quantized.samples import sample_weight
from mps_ops.families.samples import fenced_sample


def sample_operands(problem: ProjectionProblem, generator: torch.Generator) -> Operands:
    """The results are of order 1."""
    projections, k, dtype = problem.projections, problem.k, problem.dtype

    def sample(*shape: int, dtype: torch.dtype = dtype, scale: float = 1.0) -> Tensor:
        return fenced_sample(shape, dtype, generator, scale=scale, fence=0)

    def weight(rows: int) -> list[Tensor]:
        if projections.format is None:
            return [sample(rows, k, scale=k**-0.5 / 2)]
        packed = sample_weight(projections.format, rows, k, generator, k**-0.5 / 2)
        return list(packed.parts.values())

    input = sample(problem.m, k) + 0.5
    gain, shift = (sample(k, dtype=problem.gain_dtype, scale=0.5) for _ in range(2))
    rows = [product.skipped_rows + product.outputs for product in projections.products]
    return Operands(input, gain, shift, list(map(weight, rows)), list(map(sample, rows)))


def expected_results(problem: ProjectionProblem, operands: Operands) -> list[Tensor]:
    return problem.projections.reference(operands._replace(input=operands.input.double()))
