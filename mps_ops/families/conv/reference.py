"""Convolutions in ATen."""

import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from mps_ops.families.activations import ACTIVATIONS
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.problem import ConvPass, ConvShape
from mps_ops.runtime import aten_bugs


def reference(call: ConvArgs) -> tuple[Tensor, Tensor]:
    """Returns the output and the pre-activation."""
    shape = call.conv_shape()
    if call.source.is_mps and call.result_is_channels_last():
        aten_bugs.guard_channels_last_backward()
    source, other = (
        _viewed(tensor, shape.of(name))
        for tensor, name in zip((call.source, call.other), call.role.operands, strict=True)
    )
    summed = _viewed(convolve(call.role, shape, source, other, call.bias), call.result_shape())
    if call.residual is not None:
        summed = summed + call.residual
    return ACTIVATIONS[call.activation](summed), summed


def _viewed(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.dim() == len(shape) else tensor.view(shape)


def convolve(
    role: ConvPass, shape: ConvShape, source: Tensor, other: Tensor, bias: Tensor | None = None
) -> Tensor:
    """ATen pads both ends alike. So we pad the rest by hand, or trim what it gives."""
    _, _, stride, dilation, padding, _ = zip(*shape.window_axes, strict=True)
    even = [axis._replace(after=axis.before) for axis in shape.window_axes]
    _, _, height, width = shape.of(role.result)
    if role is not ConvPass.FORWARD and source.is_mps and aten_bugs.CONV_BACKWARD.is_present:
        source, other = map(aten_bugs.channels_first, (source, other))
    if role is ConvPass.TRANSPOSED:
        unreached = [
            max(axis.travel - (outputs - 1) * axis.stride, 0)
            for axis, outputs in zip(even, source.shape[2:], strict=True)
        ]
        groups = shape.groups
        result = F.conv_transpose2d(
            source, other, bias, stride, padding, unreached, groups, dilation
        )
        return _trimmed(result, height, width)

    source = _extended(source, *(axis.after - axis.before for axis in shape.window_axes))
    if role is ConvPass.FORWARD:
        result = F.conv2d(source, other, bias, stride, padding, dilation, shape.groups)
        return _trimmed(result, height, width)
    surplus = (axis.outputs - size for axis, size in zip(even, other.shape[2:], strict=True))
    grad = _extended(other, *surplus)
    weight: Tensor = conv2d_weight(
        source, shape.of("weight"), grad, stride, padding, dilation, shape.groups
    )
    return weight


def convolve_exactly(role: ConvPass, shape: ConvShape, source: Tensor, other: Tensor) -> Tensor:
    """Uses contiguous copies: ATen's float64 weight gradient is wrong for some BHWC strides."""
    return convolve(role, shape, source.double().contiguous(), other.double().contiguous())


def _extended(image: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(image, (0, max(columns, 0), 0, max(rows, 0))) if max(rows, columns) > 0 else image


def _trimmed(image: Tensor, height: int, width: int) -> Tensor:
    return image if image.shape[2:] == (height, width) else image[:, :, :height, :width]
