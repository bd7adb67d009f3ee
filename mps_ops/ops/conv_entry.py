"""Maps the arguments of torch.nn.functional's convolutions to one of our operators."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops.families.conv.args import ConvArgs, listed, require_ranks
from mps_ops.families.conv.problem import ConvPass
from mps_ops.ops import convolution
from mps_ops.ops.operator import fast_call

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
        padding, extra = convolution.named_padding(label, padding, window, stride, dilation)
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


def _in_public_terms(call: ConvArgs) -> Tensor:
    """Calls only conv2d, since an exported program must outlive our private operators."""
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
