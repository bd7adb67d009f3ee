"""A weight's gradient: the sum of the outer products of left's and right's rows."""

from typing import Any

import torch
from torch import Tensor

from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.planner import plan_gemm
from mps_ops.families.loops.copy import as_matrix
from mps_ops.ops.operator import Operator
from mps_ops.runtime import private_torch
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta


def _reference(left: Tensor, right: Tensor, prefer_aten_until_tuned: bool) -> Tensor:
    left, right = (torch.atleast_2d(each).flatten(0, -2) for each in (left, right))
    return left.t() @ right


def _plan(
    plan: Plan, out: TensorMeta, left: TensorMeta, right: TensorMeta, prefer_aten_until_tuned: bool
) -> None:
    gemm = Gemm.of(as_matrix(plan, left).transposed(), as_matrix(plan, right), out)
    plan_gemm(plan, gemm, prefer_aten_until_tuned=prefer_aten_until_tuned)


class _OuterSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, prefer_aten_until_tuned: bool) -> Any:
        ctx.save_for_backward(left, right)
        with private_torch.below_autograd():
            return outer_sum(left, right, prefer_aten_until_tuned)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        wants_left, wants_right, _ = ctx.needs_input_grad
        linear = torch.ops.mps_ops.linear  # by name, as its module imports this one
        return (
            linear(right, grad) if wants_left else None,
            linear(left, grad.t()) if wants_right else None,
            None,
        )


outer_sum = Operator(
    schema="_outer_sum(Tensor left, Tensor right, bool cautious=False) -> Tensor",
    label="weight_grad",
    shapes=lambda left, right, _: [(left.shape[-1], right.shape[-1])],
    reference=_reference,
    planner=_plan,
    differentiable=_OuterSum.apply,
).register()
