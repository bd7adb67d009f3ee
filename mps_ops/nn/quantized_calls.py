"""Calls the operators on a quantized layer's buffers."""

from typing import Any

from torch import Tensor

from mps_ops.ops import packing
from mps_ops.ops.operator import fast_call
from mps_ops.ops.quantized_linear import quantized_linear

_call_linear = fast_call(quantized_linear)


def linear(layer: Any, input: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and bias.dtype != input.dtype:  # PEFT widens parameters, and not buffers.
        bias = bias.to(input.dtype)
    mode = layer.mode
    options = layer.bits, layer.group_size, None, "none", mode
    others = (None, None) if mode == "affine" else (layer.block_scales, layer.table)
    return _call_linear(input, layer.packed, layer.scales, layer.offsets, bias, *options, *others)


def embedding(layer: Any, indices: Tensor) -> Tensor:
    rows: Tensor = packing.quantized_embedding(indices, *_weight_arguments(layer))
    return rows


def dequantize(layer: Any) -> Tensor:
    dense: Tensor = packing.dequantize(*_weight_arguments(layer))
    return dense


def _weight_arguments(layer: Any) -> tuple[object, ...]:
    dtype = None if layer.mode == "affine" else str(layer.dense_dtype).removeprefix("torch.")
    options = layer.bits, layer.group_size, layer.mode, layer.block_scales, layer.table, dtype
    return layer.packed, layer.scales, layer.offsets, *options
