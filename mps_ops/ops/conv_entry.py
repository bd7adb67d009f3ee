"""From the arguments of torch.nn.functional's convolutions to one of our operators."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops.families.conv.args import ConvArgs, listed, require_ranks
from mps_ops.families.conv.problem import ConvPass
from mps_ops.ops import convolution
from mps_ops.runtime.private_torch import fast_call

Sizes = int | Sequence[int]

_conv2d = fast_call(convolution.conv2d)
_conv_transpose2d = fast_call(convolution.conv_transpose2d)
_forward = fast_call(convolution.PRIVATE[ConvPass.FORWARD])
_transposed = fast_call(convolution.PRIVATE[ConvPass.TRANSPOSED])


def transposed(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
    prefer_aten_until_tuned: bool = False,
) -> Tensor:
    stride, padding, output_padding, dilation = map(
        listed, (stride, padding, output_padding, dilation)
    )
    if not prefer_aten_until_tuned or torch.compiler.is_exporting():
        return _conv_transpose2d(
            input, weight, bias, stride, padding, output_padding, groups, dilation
        )
    call = ConvArgs(ConvPass.TRANSPOSED, input, weight, bias, stride, padding, dilation, groups)
    return _transposed(
        *call._replace(output_padding=output_padding, prefer_aten_until_tuned=True)[1:]
    )


def forward(
    spatial_axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    residual: Tensor | None = None,
    activation: str = "none",
    prefer_aten_until_tuned: bool = False,
) -> Tensor:
    label = f"conv{spatial_axes}d"
    if isinstance(weight, Tensor) and weight.dim() != spatial_axes + 2:  # or it is torch.fx's proxy
        require_ranks(label, input, weight, spatial_axes)
    stride, dilation = listed(stride), listed(dilation)
    if isinstance(padding, str):
        window = [weight.shape[2 + axis] for axis in range(spatial_axes)]
        padding, extra = named_padding(label, padding, window, stride, dilation)
    else:
        padding, extra = listed(padding), [0]
    arguments = input, weight, bias, stride, padding, dilation, groups, residual, activation
    if spatial_axes == 2 and not prefer_aten_until_tuned and not any(extra):
        return _conv2d(*arguments)
    call = ConvArgs(
        ConvPass.FORWARD,
        *arguments,
        extra_padding=extra,
        prefer_aten_until_tuned=prefer_aten_until_tuned,
    )
    return _in_public_terms(call) if torch.compiler.is_exporting() else _forward(*call[1:])


def named_padding(
    label: str, name: str, window: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[list[int], list[int]]:
    """At both ends, and what more there is at the far one."""
    if name == "valid":
        return [0], [0]
    if name != "same":
        raise RuntimeError(f"{label}: invalid padding string {name!r}; expected 'valid' or 'same'")
    if any(each > 1 for each in stride):
        raise RuntimeError(
            f"{label}: padding='same' is not supported for strided convolutions, "
            f"and the stride is {tuple(stride)}"
        )
    spacings = [*dilation, *dilation, 1, 1]  # the operator refuses a bad dilation
    totals = [abs(each) * (taps - 1) for each, taps in zip(spacings, window, strict=False)]
    return [total // 2 for total in totals], [total % 2 for total in totals]


def _in_public_terms(call: ConvArgs) -> Tensor:
    """For a program that will be saved, and must outlive our private operators."""
    _, input, weight, bias, stride, padding, dilation, groups, residual, activation, *_ = call
    if any(call.extra_padding):
        input = F.pad(input, [side for extra in call.extra_padding[::-1] for side in (0, extra)])
    if weight.dim() == 4:
        return _conv2d(input, weight, bias, stride, padding, dilation, groups, residual, activation)
    input, weight = input.unsqueeze(-2), weight.unsqueeze(-2)
    residual = None if residual is None else torch.atleast_1d(residual).unsqueeze(-2)
    window = [1, *stride], [0, *padding], [1, *dilation]
    out = _conv2d(input, weight, bias, *window, groups, residual, activation)
    return out.squeeze(-2).contiguous()
