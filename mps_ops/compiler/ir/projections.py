"""The primitive for several products with one input of a few rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from mps_ops.compiler.ir.nodes import Primitive
from mps_ops.families.gemm.epilogue_binding import EpilogueBinding
from mps_ops.families.projections.planner import plan_projections
from mps_ops.families.projections.problem import Projections
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides


@dataclass(frozen=True)
class Project(Primitive):
    """It has no gradient, and so is only for graphs that autograd does not see."""

    projections: Projections
    name: str = "projections"

    @property
    def takes_epilogue(self) -> bool:
        return len(self.projections.result_widths) == 1

    def meta(self, *operands: TensorMeta) -> list[TensorMeta]:
        shapes = ((*operands[0].shape[:-1], width) for width in self.projections.result_widths)
        return [operands[0]._replace(shape=own, strides=dense_strides(own)) for own in shapes]

    def reference(self, *operands: Tensor) -> list[Tensor]:
        return self.projections.reference(self.projections.operands(operands))

    def plan(
        self,
        plan: Plan,
        operands: Sequence[TensorMeta],
        results: Sequence[TensorMeta],
        epilogue: EpilogueBinding | None,
    ) -> None:
        given = self.projections.operands(operands)
        plan_projections(plan, self.projections, given, results, epilogue)
