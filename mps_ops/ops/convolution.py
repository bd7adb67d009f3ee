"""The operators for convolution, its transpose and its weight's gradient."""

import functools
from collections.abc import Callable, Sequence

from mps_ops.compiler.ir.nodes import Node, Unfusable
from mps_ops.compiler.lowering.context import Context
from mps_ops.compiler.lowering.rules import Ints, lowers, operator_checks
from mps_ops.compiler.trees import leaves
from mps_ops.families.checks import Operand
from mps_ops.families.conv.args import LABELS, SCHEMA, ConvArgs, listed, require_ranks
from mps_ops.families.conv.planner import plan_conv
from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.conv.reference import reference
from mps_ops.ops import conv_primitive
from mps_ops.ops.gradients import Bilinear
from mps_ops.ops.operator import LOWER_PRECISION, Operator, channels_last_if
from mps_ops.runtime import private_torch


def _rule(read: Callable[..., ConvArgs]) -> Callable[..., Node]:
    def lower(
        context: Context, *args: Node | Ints | str | None, **named: Node | Ints | str | None
    ) -> Node:
        with operator_checks():
            call = read(*args, **named)
        if leaves(
            Node, (call.stride, call.padding, call.dilation, call.groups, call.output_padding)
        ):
            raise Unfusable("it has a tensor for a size")
        return conv_primitive.lower(context, call)

    return lower


def _register(
    signature: str, role: ConvPass, read: Callable[..., ConvArgs], activation_at: int | None
) -> private_torch.OpOverload:
    return Operator(
        schema=f"{signature} -> Tensor",
        label=LABELS[role],
        shapes=lambda *args: [read(*args).result_shape()],
        strides=channels_last_if(lambda *args: read(*args).result_is_channels_last()),
        reference=lambda *args: reference(read(*args))[0],
        planner=lambda plan, out, *args: plan_conv(plan, read(*args), out),
        autocast=LOWER_PRECISION,
        lower=_rule(read),
        saving=Bilinear(
            lambda *args: _conv_for_training(*read(*args)[1:]),
            activation_at,
            lambda *args: signature.endswith(SCHEMA) and args[-1],
        ),
    ).register()


def named_padding(
    label: str, name: str, window: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Returns the padding at both ends, and the extra padding at the far one."""
    if name == "valid":
        return [0], [0]
    if name != "same":
        raise RuntimeError(f"{label}: invalid padding string {name!r}; expected 'valid' or 'same'")
    if any(step > 1 for step in stride):
        raise RuntimeError(
            f"{label}: padding='same' is not supported for strided convolutions, "
            f"and the stride is {tuple(stride)}"
        )
    spacings = [*dilation, *dilation, 1, 1]  # the operator refuses a bad dilation
    totals = [abs(spacing) * (taps - 1) for spacing, taps in zip(spacings, window, strict=False)]
    return [total // 2 for total in totals], [total % 2 for total in totals]


def _forward_call(
    spatial_axes: int,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    residual: Operand | None = None,
    activation: str = "none",
) -> ConvArgs:
    label, stride, dilation, extra = f"conv{spatial_axes}d", listed(stride), listed(dilation), [0]
    require_ranks(label, input, weight, spatial_axes)
    if isinstance(padding, str):
        padding, extra = named_padding(label, padding, weight.shape[2:], stride, dilation)
    window = stride, listed(padding), dilation, groups
    return ConvArgs(
        ConvPass.FORWARD, input, weight, bias, *window, residual, activation, extra_padding=extra
    )


def _transposed_call(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> ConvArgs:
    require_ranks("conv_transpose2d", input, weight, 2)
    window = listed(stride), listed(padding), listed(dilation)
    return ConvArgs(
        ConvPass.TRANSPOSED,
        input,
        weight,
        bias,
        *window,
        groups,
        output_padding=listed(output_padding),
    )


conv2d = _register(
    "conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
    'int[2] dilation=1, int groups=1, Tensor? residual=None, str activation="none")',
    ConvPass.FORWARD,
    functools.partial(_forward_call, 2),
    activation_at=8,
)
conv_transpose2d = _register(
    "conv_transpose2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, "
    "int[2] padding=0, int[2] output_padding=0, int groups=1, int[2] dilation=1)",
    ConvPass.TRANSPOSED,
    _transposed_call,
    activation_at=None,
)
# These take all of a ConvArgs but its role.
PRIVATE = {
    role: _register(
        f"_conv_{role}{SCHEMA}", role, functools.partial(ConvArgs, role), activation_at=8
    )
    for role in ConvPass
}
_forward = functools.partial(ConvArgs, ConvPass.FORWARD)
_conv_for_training = Operator(
    schema=f"_conv_for_training{SCHEMA} -> (Tensor, Tensor)",  # the output and the pre-activation
    label=LABELS[ConvPass.FORWARD],
    shapes=lambda *args: [_forward(*args).result_shape()] * 2,
    strides=channels_last_if(lambda *args: _forward(*args).result_is_channels_last()),
    reference=lambda *args: reference(_forward(*args)),
    planner=lambda plan, *args: plan_conv(plan, _forward(*args[2:]), *args[:2]),
).register()

lowers("conv1d", takes_context=True)(_rule(functools.partial(_forward_call, 1)))
lowers("conv2d", takes_context=True)(_rule(functools.partial(_forward_call, 2)))
lowers("conv_transpose2d", takes_context=True)(_rule(_transposed_call))
