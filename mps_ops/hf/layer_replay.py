"""Runs one transformer layer from a recording that all equal layers share.

This serves prompts and training, whose sizes change, and models that cannot be recorded whole.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from mps_ops.frontend.tracing.placeholders import Untraceable
from mps_ops.hf import cache as caches
from mps_ops.hf import masks, positions
from mps_ops.hf.recording import INDEX, Arguments, State
from mps_ops.hf.traced_cache import EmptyLayer, OneLayerCache, TracedLayer
from mps_ops.hf.trees import rebuilt

Forward = Callable[..., Any]


def call(module: torch.nn.Module, forward: Forward, args: Sequence[Any], kwargs: Any) -> Any:
    """`forward` is the class's own."""
    state, values = State.of(module, hides_index=True), [*args, *kwargs.values()]
    cache = next((value for value in values if isinstance(value, Cache)), None)
    index, *other_indices = state.indices or [None]
    layer: Any = None if cache is None else _layer_of(cache, index)
    if state.recordings is None or other_indices or (cache is not None and layer is None):
        return forward(module, *args, **kwargs)

    written: list[Tensor] = []
    count = 0
    if start := layer.get_seq_length() if layer else 0:
        count, device = values[0].shape[1], values[0].device
        layer.reserve(start + count)
        written = [layer.key_buffer, layer.value_buffer, positions.positions(start, count, device)]
        written.append(positions.length(start + count, device))
    values = [_described(value, layer.capacity if start else 0) for value in values]
    names = tuple(kwargs)
    if (given := Arguments.of(values, cache, written, (names, bool(written)))) is None:
        return forward(module, *args, **kwargs)

    def run(own_index: object, copy: Any, tensors: Sequence[Any]) -> Any:
        own = TracedLayer(*tensors[-4:]) if written else EmptyLayer()
        copies = rebuilt(given.layout, tensors, {"cache": OneLayerCache(own, own_index)})
        named = dict(zip(names, copies[len(args) :], strict=True))
        result = forward(copy, *copies[: len(args)], **named)
        if cache is not None and not own.is_updated:
            raise Untraceable("it does not update its cache")
        return (result, getattr(own, "states", ())), {}

    for own_index in INDEX, index:
        traced = functools.partial(run, own_index)
        if recording := state.recording(given, traced, own_index, is_token=count == 1):
            result, states = recording.replay([*state.tensors, *given.tensors], {})
            if written:
                layer.length += count
            elif cache is not None:
                cache.update(*states, index)
            return result
    return forward(module, *args, **kwargs)


def _layer_of(cache: Any, index: object) -> Any:
    """Returns this layer's part of the cache, if that is empty or ours."""
    if caches.of_self_attention(cache) is not cache or type(index) is not int:
        return None
    layer = cache.layers[index] if index < len(cache.layers) else caches.GrowingLayer()
    if type(layer) is caches.GrowingLayer and not torch.is_grad_enabled():
        return layer
    is_known = type(layer) in (caches.GrowingLayer, *caches.STOCK_LAYERS)
    return layer if is_known and not layer.get_seq_length() else None


def _described(value: object, capacity: int) -> object:
    if not isinstance(value, masks.LazyMask):
        return value
    padding, window = value.causal
    return masks.Causal(
        masks.padded(padding, capacity) if capacity and padding is not None else padding, window
    )
