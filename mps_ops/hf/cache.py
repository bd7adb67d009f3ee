"""A layer for transformers' DynamicCache that is written in place, and grows in steps."""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from mps_ops.runtime.integers import power_of_two, round_up

STOCK_LAYERS = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer

_SMALLEST = 256
_LARGEST_STEP = 4096


def capacity_for(length: int) -> int:
    """Each new capacity costs a copy and a plan, so they double."""
    return min(power_of_two(max(length, _SMALLEST)), round_up(length, _LARGEST_STEP))


class GrowingLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """It keeps every token, under a sliding window too, and so never rolls its buffers."""

    def __init__(self, is_sliding: bool = False) -> None:
        self.is_sliding, self.is_initialized = is_sliding, False
        self.key_buffer: Any = None
        self.value_buffer: Any = None
        self.length = self.capacity = 0

    @classmethod
    def replacing(cls, stock: Any) -> "GrowingLayer":
        layer = cls(stock.is_sliding)
        if length := stock.get_seq_length():
            # A window has dropped the first tokens, and still hides them.
            dropped = 0, 0, length - stock.keys.shape[-2], 0
            layer.update(*(torch.nn.functional.pad(x, dropped) for x in (stock.keys, stock.values)))
        return layer

    @property
    def keys(self) -> Tensor | None:
        return None if self.key_buffer is None else self.key_buffer[..., : self.length, :]

    @keys.setter
    def keys(self, tensor: Tensor | None) -> None:
        self.key_buffer = self._holding(tensor)

    @property
    def values(self) -> Tensor | None:
        return None if self.value_buffer is None else self.value_buffer[..., : self.length, :]

    @values.setter
    def values(self, tensor: Tensor | None) -> None:
        self.value_buffer = self._holding(tensor)

    def _holding(self, tensor: Tensor | None) -> Tensor | None:
        """Returns a new buffer that starts with the tensor. Its length becomes the layer's."""
        if tensor is None:
            return None
        self.device, self.dtype, self.is_initialized = tensor.device, tensor.dtype, True
        self.length = tensor.shape[-2]
        self.capacity = max(self.capacity, capacity_for(self.length))
        buffer = tensor.new_empty(*tensor.shape[:-2], self.capacity, tensor.shape[-1])
        buffer[..., : self.length, :] = tensor
        return buffer

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.keys, self.values = key_states[..., :0, :], value_states[..., :0, :]

    def reserve(self, length: int) -> None:
        if length > self.capacity:
            self.capacity = capacity_for(length)
            self.keys, self.values = self.keys, self.values

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        start, end = self.length, self.length + key_states.shape[-2]
        if not start:
            self.keys, self.values = key_states, value_states
            return key_states, value_states
        is_frozen = self.key_buffer.is_inference() and not torch.is_inference_mode_enabled()
        if end > self.capacity or is_frozen or torch.is_grad_enabled():  # Autograd keeps the old.
            self.capacity = max(self.capacity, capacity_for(end))
            self.keys, self.values = self.keys, self.values
        self.key_buffer[..., start:end, :] = key_states
        self.value_buffer[..., start:end, :] = value_states
        self.length = end
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            super().crop(tokens_to_remove)  # which says what is wrong with that
        self.length = max(self.length + tokens_to_remove, 0)

    def reset(self) -> None:
        GrowingLayer.__init__(self, self.is_sliding)


def of_self_attention(cache: Any) -> Any:
    """Returns the DynamicCache in this cache that we can work with, or None."""
    if type(cache) is cache_utils.EncoderDecoderCache:
        cache = cache.self_attention_cache
    return cache if type(cache) is cache_utils.DynamicCache and not cache.offloading else None


def adopt(cache: Any) -> None:
    """Replaces stock's attention layers with ours, in place."""
    if cache.layer_class_to_replicate is cache_utils.DynamicLayer:
        cache.layer_class_to_replicate = GrowingLayer
    if not {*map(type, cache.layers)}.isdisjoint(STOCK_LAYERS):
        cache.layers[:] = (
            GrowingLayer.replacing(layer) if type(layer) in STOCK_LAYERS else layer
            for layer in cache.layers
        )
