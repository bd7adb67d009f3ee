"""The operators for convolution, its transpose and its weight's gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mps_ops.families.conv.args import LABELS, SCHEMA, ConvArgs, listed, require_ranks
from mps_ops.families.conv.planner import plan_conv
from mps_ops.families.conv.problem import ConvPass
from mps_ops.families.conv.reference import reference
from mps_ops.ops import conv_gradients
from mps_ops.ops.operator import LOWER_PRECISION, Operator
from mps_ops.runtime import private_torch


def _register(
    signature: str, role: ConvPass, read: Callable[..., ConvArgs], results: int = 1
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
        differentiable=lambda *args: picked(conv_gradients.record(read(*args))),
        autocast=LOWER_PRECISION,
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
) -> ConvArgs:
    require_ranks("conv2d", input, weight, 2)
    window = listed(stride), listed(padding), listed(dilation)
    return ConvArgs(ConvPass.FORWARD, input, weight, bias, *window, groups, residual, activation)


def transposed_call(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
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
    _forward_call,
)
conv_transpose2d = _register(
    "conv_transpose2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, "
    "int[2] padding=0, int[2] output_padding=0, int groups=1, int[2] dilation=1)",
    ConvPass.TRANSPOSED,
    transposed_call,
)
# These take all of a ConvArgs but its role.
PRIVATE = {
    role: _register(f"_conv_{role}{SCHEMA}", role, functools.partial(ConvArgs, role))
    for role in ConvPass
}
_register(  # gradients.py calls it by name
    f"_conv_for_training{SCHEMA}",
    ConvPass.FORWARD,
    functools.partial(ConvArgs, ConvPass.FORWARD),
    results=2,
)
