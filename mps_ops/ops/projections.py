"""The tuner's way to launch projections. It returns their first result."""

from collections.abc import Sequence

from torch import Tensor

from mps_ops.compiler.ir.projections import Project
from mps_ops.families.projections.workload import decoded
from mps_ops.ops.operator import Operator
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta


def _shapes(operands: Sequence[Tensor], text: str) -> list[tuple[int, ...]]:
    return [(*operands[0].shape[:-1], decoded(text).result_widths[0])]


def _plan(plan: Plan, first: TensorMeta, operands: Sequence[TensorMeta], text: str) -> None:
    primitive = Project(decoded(text))
    others = [plan.allocate(meta.shape, meta.dtype) for meta in primitive.meta(*operands)[1:]]
    primitive.plan(plan, operands, [first, *others], None)


Operator(
    schema="_projections(Tensor[] operands, str projections) -> Tensor",
    label="projections",
    shapes=_shapes,
    reference=lambda operands, text: Project(decoded(text)).reference(*operands)[0],
    planner=_plan,
).register()
