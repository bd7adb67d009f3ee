"""These wrap the operators, with torch's argument names. Our own are keyword-only."""

from collections.abc import Sequence

from torch import Tensor

from mps_ops.ops import attention as _attention
from mps_ops.ops import conv_entry as _conv
from mps_ops.ops import loss as _loss
from mps_ops.ops import norms as _norms
from mps_ops.ops import packing as _packing
from mps_ops.ops.linear import linear as _linear
from mps_ops.ops.matmul import matmul as _matmul
from mps_ops.ops.operator import fast_call as _fast_call
from mps_ops.ops.quantized_linear import quantized_linear as _quantized_linear

__all__ = [
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "dequantize",
    "group_norm",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "quantize",
    "quantized_linear",
    "rms_norm",
    "scaled_dot_product_attention",
]

_call_linear = _fast_call(_linear)
_call_quantized_linear = _fast_call(_quantized_linear)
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


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    kv_length: Tensor | None = None,
) -> Tensor:
    """Computes F.scaled_dot_product_attention, and stores no score, in training either.

    Only the first `kv_length` keys exist, and the queries are then the last of them. A key is
    visible if it lies less than `window` from the query. `softcap` makes each score
    softcap * tanh(score / softcap). `sinks` has a logit for each head, which joins the softmax's
    denominator. A row that sees no key gives zeros. The output lies in memory as (B, L, H, D).
    """
    torchs = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    return _attention.scaled_dot_product_attention(*torchs, window, softcap, sinks, kv_length)


def quantize(weight: Tensor, bits: int = 4, group_size: int = 64) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (packed, scales, offsets) as MLX does, with groups along the last axis.

    A weight stands for scale * code + offset. A group that is not finite gets a scale of NaN.
    """
    packed, scales, offsets = _packing.quantize(weight.detach(), bits, group_size)
    return packed, scales, offsets


def dequantize(
    packed: Tensor, scales: Tensor, offsets: Tensor, bits: int = 4, group_size: int = 64
) -> Tensor:
    """Returns the dense weight, in the dtype of the scales."""
    dense: Tensor = _packing.dequantize(packed, scales, offsets, bits, group_size)
    return dense


def quantized_linear(
    input: Tensor,
    packed: Tensor,
    scales: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    bits: int = 4,
    group_size: int = 64,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """Computes `linear` with a weight from `quantize`, which stays packed, in backward too.

    The scales and offsets may have another floating dtype than the input.
    """
    options = bits, group_size, residual, activation, "affine", None, None
    return _call_quantized_linear(input, packed, scales, offsets, bias, *options)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """Computes the cross entropy of `linear`'s logits, a chunk of rows at a time."""
    settings = reduction, ignore_index, label_smoothing, softcap
    operands = input, linear_weight, target, linear_bias, weight
    loss: Tensor = _loss.linear_cross_entropy(*operands, *settings)
    return loss
