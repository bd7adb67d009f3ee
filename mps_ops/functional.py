"""These wrap the operators, with torch's argument names. Our own are keyword-only."""

from collections.abc import Sequence

from torch import Tensor

from mps_ops.ops import conv_entry as _conv
from mps_ops.ops import norms as _norms
from mps_ops.ops.linear import linear as _linear
from mps_ops.ops.matmul import matmul as _matmul
from mps_ops.ops.operator import fast_call as _fast_call

__all__ = [
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "group_norm",
    "layer_norm",
    "linear",
    "matmul",
    "rms_norm",
]

_call_linear = _fast_call(_linear)
_call_matmul = _fast_call(_matmul)
_call_layer_norm = _fast_call(_norms.layer_norm)
_call_rms_norm = _fast_call(_norms.rms_norm)
_call_group_norm = _fast_call(_norms.group_norm)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """Returns activation(input @ weight.T + bias + residual), in one launch.

    The residual broadcasts. The activation is "none", "relu", "relu6", "gelu", "gelu_tanh",
    "silu", "sigmoid" or "tanh".
    """
    return _call_linear(input, weight, bias, residual, activation)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """Computes torch.matmul, with its batching and broadcasting."""
    return _call_matmul(input, other)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _conv.Sizes = 1,
    padding: _conv.Sizes | str = 0,
    dilation: _conv.Sizes = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """Returns activation(F.conv1d(...) + residual). The output is contiguous."""
    window = stride, padding, dilation, groups
    return _conv.forward(1, input, weight, bias, *window, residual, activation)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _conv.Sizes = 1,
    padding: _conv.Sizes | str = 0,
    dilation: _conv.Sizes = 1,
    groups: int = 1,
    *,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """Returns activation(F.conv2d(...) + residual), in channels_last if either operand is."""
    window = stride, padding, dilation, groups
    return _conv.forward(2, input, weight, bias, *window, residual, activation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _conv.Sizes = 1,
    padding: _conv.Sizes = 0,
    output_padding: _conv.Sizes = 0,
    groups: int = 1,
    dilation: _conv.Sizes = 1,
) -> Tensor:
    """Computes F.conv_transpose2d. The output is channels_last if either operand is."""
    return _conv.transposed(input, weight, bias, stride, padding, output_padding, groups, dilation)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Computes F.layer_norm, in one launch. The parameters may be float32 whatever the input is."""
    return _call_layer_norm(input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Computes F.rms_norm, in one launch. The weight may be float32 whatever the input is."""
    return _call_rms_norm(input, normalized_shape, weight, eps)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str = "none",
) -> Tensor:
    """Returns activation(F.group_norm(...)). The output is channels_last if the input is."""
    return _call_group_norm(input, num_groups, weight, bias, eps, activation)
