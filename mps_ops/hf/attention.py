"""transformers' attention function, on our kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from mps_ops import functional
from mps_ops.hf import masks, positions

NAME = "mps_ops"


class Cached(NamedTuple):
    """A traced cache gives this for its keys or values. Only our attention can read it."""

    buffer: Tensor
    length: Tensor


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Without a mask, it is causal as transformers' "sdpa" is."""
    mask, window, length = attention_mask, None, None
    if isinstance(mask, masks.LazyMask):
        mask = mask.causal
    if isinstance(key, Cached):
        if not isinstance(mask, masks.Causal):
            raise TypeError("our cache is read in place only under a causal mask")
        (key, length), (value, _) = key, value
    queries, keys = query.shape[2], key.shape[2]

    if isinstance(mask, masks.Causal):
        is_causal, (mask, window) = queries > 1, mask
        mask = None if mask is None else mask[:, None, None, :]
        window = window if window is not None and window < keys else None
        if length is None and queries != keys and (is_causal or window is not None):
            length = positions.length(keys, query.device)
    else:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        is_causal = bool(is_causal and mask is None and queries > 1)
    if position_bias is not None:
        mask = _with_bias(mask, position_bias)

    options = {"window": window, "softcap": softcap, "sinks": s_aux, "kv_length": length}
    is_grouped = query.shape[1] != key.shape[1]
    out = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout,
        is_causal,
        scaling,
        is_grouped,
        **options,  # type: ignore[arg-type]
    )
    return out.transpose(1, 2), None


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, masks.create_mask)
