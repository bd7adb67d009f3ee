"""transformers' mask function for our attention. It describes a causal mask, and builds none."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from mps_ops.frontend.tracing.placeholders import is_tracing
from mps_ops.runtime import private_torch
from mps_ops.runtime.plan import mapped


class Causal(NamedTuple):
    """The queries are the last of the keys."""

    padding: Tensor | None  # (B, S), False where a key is hidden
    window: int | None


class LazyMask(Tensor):
    """Our attention reads only its `causal`. Any other reader gets the whole mask."""

    causal: Causal
    build: Callable[[], Tensor]

    __torch_function__ = private_torch.no_torch_function  # type: ignore[assignment]

    def __new__(
        cls, causal: Causal, build: Callable[[], Tensor], shape: Sequence[int], device: object
    ) -> "LazyMask":
        options = {"dtype": torch.bool, "device": device}
        self: LazyMask = private_torch.tensor_without_data(cls, shape, None, **options)
        self.causal, self.build = causal, functools.cache(build)
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return op(*mapped(built, args), **{name: built(x) for name, x in (kwargs or {}).items()})


def built(mask: Any) -> Any:
    return mask.build() if isinstance(mask, LazyMask) else mask


def padded(padding: Tensor, capacity: int) -> Tensor:
    """Widens it to a cache's buffers, so that its shape does not change from token to token."""
    return F.pad(padding, (0, capacity - padding.shape[-1]))


def create_mask(**given: Any) -> object:
    function = given.get("mask_function", masking_utils.causal_mask_function)
    padding, queries, keys = given.get("attention_mask"), given["q_length"], given["kv_length"]
    if torch.compiler.is_compiling():
        return masking_utils.sdpa_mask(**given)
    if function is masking_utils.bidirectional_mask_function:
        if padding is None and given.get("allow_is_bidirectional_skip"):
            return None
        if padding is not None and padding.shape[-1] == keys:
            return padding[:, None, None, :].expand(-1, -1, queries, -1)

    window = _window_of(function)
    is_causal = window is not None or function is masking_utils.causal_mask_function
    first_query, first_key = given.get("q_offset", 0), given.get("kv_offset", 0)
    if is_causal and is_tracing():  # and so with one of our own caches
        return Causal(padding, window)
    # A static cache has places after the last query.
    ends_together = type(first_query) is int and first_query + queries == first_key + keys
    if not (is_causal and ends_together and (padding is None or padding.shape[-1] == keys)):
        return masking_utils.sdpa_mask(**given)
    always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    build = functools.partial(masking_utils.sdpa_mask, **given | always)
    shape = given["batch_size"], 1, queries, keys
    return LazyMask(Causal(padding, window), build, shape, given.get("device", "cpu"))


def _window_of(function: Any) -> int | None:
    """Returns the window, if this is what sliding_window_causal_mask_function makes."""
    model = masking_utils.sliding_window_causal_mask_function(1)
    if getattr(function, "__code__", None) is not model.__code__:
        return None
    (own,), (models,) = _closure(function), _closure(model)
    if [getattr(part, "__code__", None) for part in own] != [part.__code__ for part in models]:
        return None
    return int(*_closure(own[0]))


def _closure(function: Any) -> list[Any]:
    return [cell.cell_contents for cell in inspect.unwrap(function).__closure__]
