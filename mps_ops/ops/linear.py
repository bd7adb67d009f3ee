"""The operator linear, which is activation(input @ weight.T + bias + residual)."""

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
from mps_ops.ops.gradients import Bilinear
from mps_ops.ops.operator import LOWER_PRECISION, Operator
from mps_ops.runtime import private_torch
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
    """Returns the output and the pre-activation."""
    is_row = bias is not None and bias.dim() == 1 and weight.dim() == 2
    row, other_bias = (bias, None) if is_row else (None, bias)  # addmm takes only a row
    if input.is_mps and input.layout == weight.layout == torch.strided:
        summed = multiply_rows(input, weight.t(), row)
    else:
        summed = F.linear(input, weight, row)
    for addend in other_bias, residual:
        if addend is not None:
            summed = summed + addend
    return ACTIVATIONS[activation](summed), summed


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


_linear_for_training = Operator(
    schema=f"_linear_for_training{_ARGUMENTS} -> (Tensor, Tensor)",
    label="linear",
    shapes=lambda *args: [_shape(*args)] * 2,
    reference=_reference,
    planner=lambda plan, *args: plan_gemm(plan, _as_gemm(*args)),
).register()


def _register(name: str, *, prefer_aten_until_tuned: bool) -> private_torch.OpOverload:
    return Operator(
        schema=f"{name}{_ARGUMENTS} -> Tensor",
        label="linear",
        shapes=lambda *args: [_shape(*args)],
        reference=lambda *args: _reference(*args)[0],
        planner=lambda plan, out, *args: plan_gemm(
            plan, _as_gemm(out, None, *args), prefer_aten_until_tuned=prefer_aten_until_tuned
        ),
        autocast=LOWER_PRECISION,
        lower=_lower,
        saving=Bilinear(_linear_for_training, 4, lambda *args: prefer_aten_until_tuned),
    ).register()


linear = _register("linear", prefer_aten_until_tuned=False)
layer_linear = _register("_cautious_linear", prefer_aten_until_tuned=True)  # pickles hold its name
