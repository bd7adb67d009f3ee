"""Convolution, its transpose and its weight's gradient. Each is the others' derivative."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mps_ops.ops.activation_grad import grad_before_activation
from mps_ops.ops.activations import ACTIVATIONS
from mps_ops.ops.conv import plan_conv, read_conv
from mps_ops.ops.conv.call import LABELS, SCHEMA, Call, is_channels_last, require_ranks
from mps_ops.ops.conv.geometry import FEW_CHANNELS, Conv
from mps_ops.ops.conv.reference import reference
from mps_ops.ops.copy import dense
from mps_ops.ops.operator import Operator, require_metal_type
from mps_ops.ops.sum import sum_to_shape
from mps_ops.registry.choice import PROBLEM_READERS
from mps_ops.registry.conv_problems import ConvProblem, Role
from mps_ops.runtime import private_torch
from mps_ops.runtime.spec import LARGEST_ALIGNMENT, dense_strides

_ROLES_BY_RESULT = {role.value[2]: role for role in Role}


class _Convolution(torch.autograd.Function):
    """The pre-activation is a second output, so that double backward can pass through it."""

    @staticmethod
    def forward(
        ctx: Any, source: Tensor, other: Tensor, bias: Any, residual: Any, settings: Call
    ) -> tuple[Tensor, Tensor | None]:
        call = settings._replace(source=source, other=other, bias=bias, residual=residual)
        with private_torch.below_autograd():
            if ACTIVATIONS[call.activation].needs_preactivation:
                out, preactivation = _for_training(*call[1:])
                point = preactivation
            else:
                out, preactivation = PRIVATE[call.role](*call[1:]), None
                point = None if call.activation == "none" else out

        wants_source, wants_other = ctx.needs_input_grad[:2]
        ctx.save_for_backward(
            source if wants_other else None, other if wants_source else None, point
        )
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.shape, ctx.spatial_axes = settings, call.conv_shape(), call.spatial_axes
        ctx.layouts = is_channels_last(source), is_channels_last(other)
        ctx.out_is_channels_last = call.result_is_channels_last()
        ctx.residual_shape = None if residual is None else residual.shape
        return out, preactivation

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_preactivation: Tensor | None) -> Any:
        source, other, point = ctx.saved_tensors
        role, channels = ctx.settings.role, -1 - ctx.spatial_axes
        # The activation's gradient is dense. In this order, it keeps the output's layout.
        inner = -1 if ctx.out_is_channels_last else channels
        grad, grad_preactivation, point = (
            None if each is None else each.movedim(channels, inner)
            for each in (grad, grad_preactivation, point)
        )
        grad = grad_before_activation(grad, grad_preactivation, point, ctx.settings.activation)
        if grad is None:
            return (None,) * 5
        grad = grad.movedim(inner, channels)

        _, _, wants_bias, wants_residual, _ = ctx.needs_input_grad
        grad_residual = sum_to_shape(grad, ctx.residual_shape) if wants_residual else None
        pixels = grad.movedim(channels, -1)
        is_image = role is not Role.WEIGHT_GRAD
        if is_image and grad.is_mps and pixels.shape[-1] > FEW_CHANNELS and pixels.stride(-1) != 1:
            pixels = dense(pixels)  # once, for all three gradients
        grad_bias = sum_to_shape(pixels, pixels.shape[-1:]) if wants_bias else None

        known = dict(zip(role.value, (source, other, pixels.movedim(-1, channels)), strict=True))
        grads = [
            _derive(ctx, _ROLES_BY_RESULT[name], known, channels_last) if wanted else None
            for name, channels_last, wanted in zip(
                role.value, ctx.layouts, ctx.needs_input_grad, strict=False
            )
        ]
        return *grads, grad_bias, grad_residual, None


def _derive(ctx: Any, role: Role, known: dict[str, Tensor], channels_last: bool) -> Any:
    """In the layout of what it is the gradient of, or autograd copies."""
    source, other, _ = map(known.get, role.value)
    call = Call.on(role, ctx.shape, source, other, ctx.spatial_axes)
    call = call._replace(channels_last=channels_last, cautious=ctx.settings.cautious)
    return PRIVATE[role](*call[1:])


def _differentiable(call: Call) -> Any:
    settings = call._replace(source=None, other=None, bias=None, residual=None)
    return _Convolution.apply(call.source, call.other, call.bias, call.residual, settings)


def _register(
    signature: str, role: Role, read: Callable[..., Call], results: int = 1
) -> private_torch.OpOverload:
    """A second result is the pre-activation."""

    def picked(pair: Sequence[Any]) -> Any:
        return tuple(pair) if results == 2 else pair[0]

    return Operator(
        schema=f"{signature} -> {'Tensor' if results == 1 else '(Tensor, Tensor)'}",
        label=LABELS[role],
        shapes=lambda *args: [read(*args).result_shape()] * results,
        channels_last=lambda *args: read(*args).result_is_channels_last(),
        reference=lambda *args: picked(reference(read(*args))),
        planner=lambda plan, *args: plan_conv(plan, read(*args[results:]), *args[:results]),
        differentiable=lambda *args: picked(_differentiable(read(*args))),
        autocasts=True,
    ).register()


def _forward_call(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    residual: Any = None,
    activation: str = "none",
) -> Call:
    require_ranks("conv2d", input, weight, 2)
    window = listed(stride), listed(padding), listed(dilation)
    return Call(Role.FORWARD, input, weight, bias, *window, groups, residual, activation)


def transposed_call(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> Call:
    require_ranks("conv_transpose2d", input, weight, 2)
    window = listed(stride), listed(padding), listed(dilation)
    return Call(
        Role.TRANSPOSED, input, weight, bias, *window, groups, output_padding=listed(output_padding)
    )


def listed(values: int | Sequence[int]) -> Sequence[int]:
    return values if isinstance(values, list | tuple) else [values]  # type: ignore[list-item]


def problem_of(call: Call) -> ConvProblem:
    """Its tensors are Specs."""
    shape = call.result_shape()
    require_metal_type(call.source.dtype)
    strides = dense_strides(shape, call.result_is_channels_last())
    out = call.source._replace(shape=shape, strides=strides, alignment=LARGEST_ALIGNMENT)
    return read_conv(Conv.of(call, out))[0]


conv2d = _register(
    "conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
    'int[2] dilation=1, int groups=1, Tensor? residual=None, str activation="none")',
    Role.FORWARD,
    _forward_call,
)
conv_transpose2d = _register(
    "conv_transpose2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, "
    "int[2] padding=0, int[2] output_padding=0, int groups=1, int[2] dilation=1)",
    Role.TRANSPOSED,
    transposed_call,
)
# These take all of a Call but its role.
PRIVATE = {
    role: _register(f"_conv_{role}{SCHEMA}", role, functools.partial(Call, role)) for role in Role
}
_for_training = _register(
    f"_conv_for_training{SCHEMA}", Role.FORWARD, functools.partial(Call, Role.FORWARD), results=2
)

PROBLEM_READERS["conv2d"] = lambda *args, **named: problem_of(_forward_call(*args, **named))
PROBLEM_READERS["conv_transpose2d"] = lambda *args, **named: problem_of(
    transposed_call(*args, **named)
)
