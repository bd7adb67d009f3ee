"""Runs a whole model's step for one token from one recording, with no Python for each layer."""

import copy
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from mps_ops.frontend.tracing.placeholders import Untraceable
from mps_ops.hf import cache as caches
from mps_ops.hf import masks, positions
from mps_ops.hf.recording import Arguments, State
from mps_ops.hf.traced_cache import TracedLayer
from mps_ops.hf.trees import rebuilt

Forward = Callable[..., Any]

_length, _capacity, _is_filled = map(operator.attrgetter, ("length", "capacity", "is_initialized"))
_buffers = operator.attrgetter("key_buffer", "value_buffer")
_states = operator.attrgetter("keys", "values")


def call(model: Any, forward: Forward, args: Sequence[Any], kwargs: Any, cache: Any) -> Any:
    """Returns None if the call is not of this kind, or cannot be recorded."""
    own, prefix = (
        caches.of_self_attention(cache),
        "" if not hasattr(cache, "is_updated") else "decoder_",
    )
    ids = args[0] if args and not prefix else kwargs.get(f"{prefix}input_ids")
    if ids is None or ids.shape[1:] != (1,) or {*map(type, own.layers)} != {caches.GrowingLayer}:
        return None
    lengths = [*map(_length, own.layers)]
    layers, start = [*itertools.compress(own.layers, lengths)], max(lengths)
    state = State.of(model)
    if state.recordings is None or {*lengths} - {0} != {start}:
        return None

    if start >= min(map(_capacity, layers)):
        for layer in layers:
            layer.reserve(start + 1)
    if (mask := kwargs.get(f"{prefix}attention_mask")) is not None:
        if not isinstance(mask, Tensor) or mask.shape[1:] != (start + 1,):
            return None
        kwargs = kwargs | {f"{prefix}attention_mask": masks.padded(mask, layers[0].capacity)}
    crossed = cache.cross_attention_cache.layers if prefix else []
    form = tuple(map(bool, lengths)), tuple(map(_is_filled, crossed))
    of_cache = [
        positions.positions(start, 1, ids.device),
        positions.length(start + 1, ids.device),
        *itertools.chain.from_iterable(map(_buffers, layers)),
        *itertools.chain.from_iterable(map(_states, filter(_is_filled, crossed))),
    ]
    if (given := Arguments.of((args, kwargs), cache, of_cache, form)) is None:
        return None

    def run(copy: Any, tensors: Sequence[Tensor]) -> Any:
        stand_in, written = _traced(cache, tensors[-len(of_cache) :])
        own_args, own_kwargs = rebuilt(given.layout, tensors, {"cache": stand_in})
        result = forward(copy, *own_args, **own_kwargs)
        if not all(layer.is_updated for layer in written):
            raise Untraceable("it does not update all of its cache")
        return result, {"cache": stand_in}

    if not (recording := state.recording(given, run, is_token=True)):
        return None
    result = recording.replay([*state.tensors, *given.tensors], {"cache": cache})
    for layer in layers:
        layer.length = start + 1
    return result


def _traced(cache: Any, tensors: Sequence[Tensor]) -> tuple[Any, list[TracedLayer]]:
    """Returns a copy of the cache that holds these placeholders, and its layers to be written."""
    step, rest = tensors[:2], iter(tensors[2:])
    own = copy.copy(caches.of_self_attention(cache))
    own.layers = [
        TracedLayer(next(rest), next(rest), step[0], step[1], layer.is_sliding)
        if layer.length
        else _Unused(layer)
        for layer in own.layers
    ]
    written = [layer for layer in own.layers if isinstance(layer, TracedLayer)]
    if not hasattr(cache, "is_updated"):
        return own, written
    whole = copy.copy(cache)
    whole.self_attention_cache, whole.is_updated = own, dict(cache.is_updated)
    whole.cross_attention_cache = crossed = copy.copy(cache.cross_attention_cache)
    crossed.layers = list(map(copy.copy, crossed.layers))
    for layer in crossed.layers:
        layer.update = None
        if layer.is_initialized:
            layer.keys, layer.values = next(rest), next(rest)
    return whole, written


class _Unused:
    """A cache may have more layers than its decoder does. Any use of this ends the trace."""

    def __init__(self, layer: Any) -> None:
        self.is_sliding = layer.is_sliding
