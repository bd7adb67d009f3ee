"""Tunes projections, through an operator that takes their description as text."""

import json

import torch
from torch import Tensor

from mps_ops.families.projections import samples
from mps_ops.families.projections.problem import Norm, Product, ProjectionProblem, Projections
from mps_ops.families.quantized.formats import Format
from mps_ops.registry.workload import Workload


def decoded(text: str) -> Projections:
    format, products, activation, norm = json.loads(text)
    format = format and Format._make([*format[:3], getattr(torch, format[3].split(".")[1])])
    return Projections(
        format, tuple(map(Product._make, products)), activation, norm and Norm(*norm)
    )


class ProjectionWorkload(Workload):
    """Only the first result is checked here. The kernel's self-test covers the others."""

    baseline = "the same, one by one"
    races_aten = False
    operator = "_projections"

    def __init__(self, problem: ProjectionProblem) -> None:
        self._problem = problem
        with torch.device("cpu"):
            self._operands = samples.sample_operands(problem, torch.Generator().manual_seed(0))
        flat = self._operands.flat()
        self.operands = {str(index): tensor for index, tensor in enumerate(flat)}
        self.arguments = [[x.to("mps") for x in flat], json.dumps(problem.projections, default=str)]

    def sample(self, result: Tensor) -> Tensor:
        return result

    def expected(self) -> Tensor:
        return samples.expected_results(self._problem, self._operands)[0]
