"""activation(input @ weight.T + bias + residual)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops.compiler.ir.nodes import Node
from mps_ops.compiler.lowering import matmuls
from mps_ops.compiler.lowering.context import Context
from mps_ops.families.activations import ACTIVATIONS, require_known_activation
from mps_ops.families.checks import Operand, require_alike, require_broadcast
from mps_ops.families.gemm.geometry import Gemm
from mps_ops.families.gemm.planner import plan_gemm
from mps_ops.families.gemm.reference import multiply_rows
from mps_ops.ops.activation_grad import grad_before_activation
from mps_ops.ops.operator import LOWER_PRECISION, Operator
from mps_ops.ops.outer_sum import outer_sum
from mps_ops.ops.sum import sum_to_shape
from mps_ops.runtime import private_torch
from mps_ops.runtime.plan import Plan
from mps_ops.runtime.tensor_meta import TensorMeta

_ARGUMENTS = (
    '(Tensor input, Tensor weight, Tensor? bias=None, Tensor? residual=None, str activation="none")'
)


def _shape(
    input: Operand, weight: Operand, bias: Operand | None, residual: Operand | None, activation: str
) -> tuple[int, ...]:
    require_known_activation("linear", activation)
    require_alike("linear", input=input, weight=weight, bias=bias, residual=residual)
    if not input.shape or len(weight.shape) not in (1, 2) or input.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            f"linear: input of shape {tuple(input.shape)} and weight of shape "
            f"{tuple(weight.shape)} cannot be multiplied; expected (..., K) and (N, K) or (K,)"
        )
    shape = (*input.shape[:-1], *weight.shape[:-1])
    require_broadcast("linear", "bias", bias, shape)
    require_broadcast("linear", "residual", residual, shape)
    return shape


def _reference(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str
) -> tuple[Tensor, Tensor]:
    """The output and the pre-activation."""
    is_row = bias is not None and bias.dim() == 1 and weight.dim() == 2
    row, other_bias = (bias, None) if is_row else (None, bias)  # ATen's product adds no other
    if input.is_mps and input.layout == weight.layout == torch.strided:
        summed = multiply_rows(input, weight.t(), row)
    else:
        summed = F.linear(input, weight, row)
    for addend in other_bias, residual:
        if addend is not None:
            summed = summed + addend
    return ACTIVATIONS[activation].apply(summed), summed


def _as_gemm(
    out: TensorMeta,
    preactivation: TensorMeta | None,
    input: TensorMeta,
    weight: TensorMeta,
    bias: TensorMeta | None,
    residual: TensorMeta | None,
    activation: str,
) -> Gemm:
    if len(weight.shape) == 1:
        weight = weight.unsqueezed(0)
        out = out.unsqueezed(-1)
        bias = bias and bias.unsqueezed(-1)
        residual = residual and residual.unsqueezed(-1)
    if len(input.shape) == 1:
        out = out.unsqueezed(0)
    return Gemm.of(input, weight.transposed(), out, bias, residual, activation, preactivation)


def _lower(
    context: Context,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    residual: Node | None = None,
    activation: str = "none",
) -> Node:
    result = matmuls.linear(context, input, weight, bias)
    residual = residual and context.autocast_operand(residual)
    return matmuls.with_epilogue(result, residual, activation)


class _Linear(torch.autograd.Function):
    """The pre-activation is a second output, so that double backward can pass through it."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        activation: str,
        prefer_aten_until_tuned: bool,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.prefer_aten_until_tuned = prefer_aten_until_tuned
        ctx.linear = layer_linear if prefer_aten_until_tuned else linear
        with private_torch.below_autograd():
            if ACTIVATIONS[activation].needs_preactivation:
                out, preactivation = _linear_for_training(input, weight, bias, residual, activation)
                point = preactivation
            else:
                out, preactivation = ctx.linear(input, weight, bias, residual, activation), None
                point = None if activation == "none" else out

        wants_input, wants_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(
            input if wants_weight else None, weight if wants_input else None, point
        )
        ctx.set_materialize_grads(False)
        ctx.activation = activation
        ctx.addend_shapes = [None if each is None else each.shape for each in (bias, residual)]
        ctx.weight_is_vector = weight.dim() == 1
        ctx.weight_is_transposed = weight.dim() == 2 and weight.stride(0) < weight.stride(1)
        return out, preactivation

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_preactivation: Tensor | None) -> Any:
        input, weight, point = ctx.saved_tensors
        grad = grad_before_activation(grad, grad_preactivation, point, ctx.activation)
        if grad is None:
            return (None,) * 6

        addend_grads = [
            sum_to_shape(grad, shape) if wanted else None
            for shape, wanted in zip(ctx.addend_shapes, ctx.needs_input_grad[2:4], strict=True)
        ]
        if ctx.weight_is_vector:
            grad = grad.unsqueeze(-1)
        grad_input = grad_weight = None
        if weight is not None:
            transposed = weight.unsqueeze(1) if ctx.weight_is_vector else weight.t()
            grad_input = ctx.linear(grad, transposed)
        if input is not None and ctx.weight_is_transposed:
            # In the weight's layout, or autograd copies.
            grad_weight = outer_sum(input, grad, ctx.prefer_aten_until_tuned).t()
        elif input is not None:
            grad_weight = outer_sum(grad, input, ctx.prefer_aten_until_tuned)
            grad_weight = grad_weight.squeeze(0) if ctx.weight_is_vector else grad_weight
        return grad_input, grad_weight, *addend_grads, None, None


def _register(name: str, *, prefer_aten_until_tuned: bool) -> private_torch.OpOverload:
    def planner(plan: Plan, out: TensorMeta, *args: Any) -> None:
        plan_gemm(plan, _as_gemm(out, None, *args), prefer_aten_until_tuned=prefer_aten_until_tuned)

    return Operator(
        schema=f"{name}{_ARGUMENTS} -> Tensor",
        label="linear",
        shapes=lambda *args: [_shape(*args)],
        reference=lambda *args: _reference(*args)[0],
        planner=planner,
        differentiable=lambda *args: _Linear.apply(*args, prefer_aten_until_tuned)[0],
        autocast=LOWER_PRECISION,
        lower=_lower,
    ).register()


linear = _register("linear", prefer_aten_until_tuned=False)
layer_linear = _register("_cautious_linear", prefer_aten_until_tuned=True)  # for layers

_linear_for_training = Operator(
    schema=f"_linear_for_training{_ARGUMENTS} -> (Tensor, Tensor)",
    label="linear",
    shapes=lambda *args: [_shape(*args)] * 2,
    reference=_reference,
    planner=lambda plan, *args: plan_gemm(plan, _as_gemm(*args)),
    differentiable=lambda *args: _Linear.apply(*args, False),
).register()
