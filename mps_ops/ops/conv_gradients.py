"""Autograd for every role: the derivatives of each are the other two."""

from typing import Any

import torch
from torch import Tensor

from mps_ops.families.activations import ACTIVATIONS
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.geometry import FEW_CHANNELS
from mps_ops.families.conv.problem import ConvPass
from mps_ops.ops.activation_grad import grad_before_activation
from mps_ops.ops.copy import dense
from mps_ops.ops.sum import sum_to_shape
from mps_ops.runtime import private_torch
from mps_ops.runtime.tensor_meta import is_channels_last

_ROLES_BY_RESULT = {role.result: role for role in ConvPass}


def record(call: ConvArgs) -> Any:
    """Returns the output, and the pre-activation if backward needs it."""
    settings = call._replace(source=None, other=None, bias=None, residual=None)
    return _Convolution.apply(call.source, call.other, call.bias, call.residual, settings)


def _run(call: ConvArgs, operator: str | None = None) -> Any:
    """By name, as the operators' module imports this one."""
    return getattr(torch.ops.mps_ops, operator or f"_conv_{call.role}").default(*call[1:])


class _Convolution(torch.autograd.Function):
    """The pre-activation is a second output, so that double backward can pass through it."""

    @staticmethod
    def forward(
        ctx: Any, source: Tensor, other: Tensor, bias: Any, residual: Any, settings: ConvArgs
    ) -> tuple[Tensor, Tensor | None]:
        call = settings._replace(source=source, other=other, bias=bias, residual=residual)
        with private_torch.below_autograd():
            if ACTIVATIONS[call.activation].needs_preactivation:
                out, preactivation = _run(call, "_conv_for_training")
                point = preactivation
            else:
                out, preactivation = _run(call), None
                point = None if call.activation == "none" else out

        wants_source, wants_other = ctx.needs_input_grad[:2]
        ctx.save_for_backward(
            source if wants_other else None, other if wants_source else None, point
        )
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.shape, ctx.spatial_axes = settings, call.conv_shape(), call.spatial_axes
        ctx.layouts = {
            call.role.source: is_channels_last(source),
            call.role.other: is_channels_last(other),
        }
        ctx.out_is_channels_last = call.result_is_channels_last()
        ctx.residual_shape = None if residual is None else residual.shape
        return out, preactivation

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_preactivation: Tensor | None) -> Any:
        source, other, point = ctx.saved_tensors
        role, channels = ctx.settings.role, -1 - ctx.spatial_axes
        innermost = channels if ctx.out_is_channels_last else -1
        grad = grad_before_activation(
            grad, grad_preactivation, point, ctx.settings.activation, innermost
        )
        if grad is None:
            return (None,) * 5

        wants_source, wants_other, wants_bias, wants_residual, _ = ctx.needs_input_grad
        pixels = grad.movedim(channels, -1)
        is_image = role is not ConvPass.WEIGHT_GRAD
        if is_image and grad.is_mps and pixels.shape[-1] > FEW_CHANNELS and pixels.stride(-1) != 1:
            pixels = dense(pixels)  # once, for three gradients
        known = {role.source: source, role.other: other, role.result: pixels.movedim(-1, channels)}
        return (
            _gradient_of(role.source, known, ctx) if wants_source else None,
            _gradient_of(role.other, known, ctx) if wants_other else None,
            sum_to_shape(pixels, pixels.shape[-1:]) if wants_bias else None,
            sum_to_shape(grad, ctx.residual_shape) if wants_residual else None,
            None,
        )


def _gradient_of(operand: str, known: dict[str, Tensor], ctx: Any) -> Any:
    """In the operand's layout, or autograd copies."""
    role = _ROLES_BY_RESULT[operand]
    call = ConvArgs.on(role, ctx.shape, known[role.source], known[role.other], ctx.spatial_axes)
    return _run(
        call._replace(
            channels_last=ctx.layouts[operand],
            prefer_aten_until_tuned=ctx.settings.prefer_aten_until_tuned,
        )
    )
