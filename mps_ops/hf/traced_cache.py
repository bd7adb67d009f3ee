"""What stands for a cache while a forward is recorded."""

from typing import Any

from torch import Tensor
from transformers import cache_utils

from mps_ops.frontend.tracing.placeholders import Untraceable
from mps_ops.hf.attention import Cached


class TracedLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """Writes into a GrowingLayer's buffers, at positions that are tensors."""

    def __init__(
        self,
        keys: Tensor,
        values: Tensor,
        positions: Tensor,
        length: Tensor,
        is_sliding: bool = False,
    ) -> None:
        self.is_sliding, self.is_initialized, self.is_updated = is_sliding, True, False
        self._buffers, self._positions, self._length = (keys, values), positions, length

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if self.is_updated:
            raise Untraceable("it updates one layer of its cache twice")
        self.is_updated = True
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer.index_copy_(2, self._positions, states)
        return tuple(Cached(buffer, self._length) for buffer in self._buffers)

    def get_seq_length(self) -> Tensor:
        if self.is_updated:
            raise Untraceable("it asks for its cache's length after an update")
        return self._positions[0]

    def get_mask_sizes(self, query_length: int) -> tuple[None, int]:
        return None, 0  # Our mask needs no sizes, and any other must not be built.


class EmptyLayer:
    """Passes the first keys and values through. They become results, for the real cache."""

    def __init__(self) -> None:
        self.states: tuple[Tensor, ...] = ()

    @property
    def is_updated(self) -> bool:
        return bool(self.states)

    def update(self, key_states: Tensor, value_states: Tensor) -> tuple[Tensor, ...]:
        if self.states:
            raise Untraceable("it updates one layer of its cache twice")
        self.states = key_states, value_states
        return self.states


class OneLayerCache:
    """A layer that is recorded alone gets this."""

    def __init__(self, layer: TracedLayer | EmptyLayer, index: object) -> None:
        self._layer, self._index = layer, index

    def update(self, keys: Tensor, values: Tensor, layer_idx: object, *_: Any, **__: Any) -> Any:
        if layer_idx is not self._index:
            raise Untraceable("it updates another layer's cache")
        return self._layer.update(keys, values)
