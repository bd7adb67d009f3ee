"""torch.matmul, with all of its batching and broadcasting. No operand is expanded in memory."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from mps_ops.compiler.lowering import matmuls
from mps_ops.families.checks import Operand, require_alike
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.planner import plan_gemm
from mps_ops.ops.operator import LOWER_PRECISION, Operator
from mps_ops.ops.outer_sum import outer_sum
from mps_ops.ops.sum import sum_to_shape
from mps_ops.runtime import private_torch
from mps_ops.runtime.tensor_meta import TensorMeta


def _shape(input: Operand, other: Operand) -> tuple[int, ...]:
    require_alike("matmul", input=input, other=other)

    def refuse(why: str) -> RuntimeError:
        return RuntimeError(
            f"matmul: input of shape {tuple(input.shape)} and other of shape "
            f"{tuple(other.shape)} cannot be multiplied: {why}"
        )

    if not input.shape or not other.shape:
        raise refuse("each needs at least one axis")
    is_column = len(other.shape) == 1
    if input.shape[-1] != (depth := other.shape[-1 if is_column else -2]):
        raise refuse(f"the inner sizes are {input.shape[-1]} and {depth}")
    batch = []
    for left, right in itertools.zip_longest(input.shape[-3::-1], other.shape[-3::-1], fillvalue=1):
        if left != right and left != 1 and right != 1:
            raise refuse(f"the batch sizes {left} and {right} do not broadcast")
        batch.append(right if left == 1 else left)
    return (*reversed(batch), *input.shape[-2:-1], *(() if is_column else other.shape[-1:]))


def _as_gemm(out: TensorMeta, input: TensorMeta, other: TensorMeta) -> Gemm:
    if len(other.shape) == 1:
        other, out = other.unsqueezed(-1), out.unsqueezed(-1)
    if len(input.shape) == 1:
        input, out = input.unsqueezed(0), out.unsqueezed(-2)
    return Gemm.of(input, other, out)


def _summed_product(left: Tensor, right: Tensor, shape: torch.Size) -> Any:
    """left @ right, summed over the axes that an operand of this shape was broadcast along."""
    as_matrices = shape if len(shape) > 1 else (left.shape[-2], right.shape[-1])
    if math.prod(shape[:-2]) == 1 and left.shape[:-2] == right.shape[:-2] and left.dim() > 2:
        return outer_sum(left.mT, right).view(shape)  # the batch joins k, and is summed in float32
    return sum_to_shape(matmul(left, right), as_matrices).view(shape)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, other: Tensor) -> Any:
        wants_input, wants_other = ctx.needs_input_grad
        ctx.save_for_backward(input if wants_other else None, other if wants_input else None)
        ctx.shapes = input.shape, other.shape
        with private_torch.below_autograd():
            return matmul(input, other)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        input, other = ctx.saved_tensors
        input_shape, other_shape = ctx.shapes
        if len(other_shape) == 1:
            grad = grad.unsqueeze(-1)
            other = None if other is None else other.unsqueeze(-1)
        if len(input_shape) == 1:
            grad = grad.unsqueeze(-2)
            input = None if input is None else input.unsqueeze(0)
        grad_input = None if other is None else _summed_product(grad, other.mT, input_shape)
        grad_other = None if input is None else _summed_product(input.mT, grad, other_shape)
        return grad_input, grad_other


matmul = Operator(
    schema="matmul(Tensor input, Tensor other) -> Tensor",
    label="matmul",
    shapes=lambda *args: [_shape(*args)],
    reference=torch.matmul,
    planner=lambda plan, *args: plan_gemm(plan, _as_gemm(*args)),
    differentiable=_Matmul.apply,
    autocast=LOWER_PRECISION,
    lower=matmuls.matmul,
).register()
