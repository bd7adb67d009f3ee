"""A call of attention, and the shapes that follow from it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from mps_ops.families.checks import require_alike, require_broadcast

LABEL = "scaled_dot_product_attention"
TENSORS = "query", "key", "value", "mask", "sinks", "length"

Sizes = tuple[int, ...]


class AttentionArgs(NamedTuple):
    """Its tensors are Tensors or TensorMetas; or nodes, for all but the checks."""

    query: Any
    key: Any
    value: Any
    mask: Any = None
    sinks: Any = None
    length: Any = None
    is_causal: bool = False
    window: int | None = None
    scale: Any = None
    softcap: Any = None

    @property
    def tensors(self) -> dict[str, Any]:
        return {name: own for name in TENSORS if (own := getattr(self, name)) is not None}

    def with_tensors(self, tensors: Iterable[Any]) -> "AttentionArgs":
        """Replaces those that it has, in order, and ignores any more."""
        return self._replace(**dict(zip(self.tensors, tensors, strict=False)))

    @property
    def is_torchs(self) -> bool:
        """Says whether torch's own function can do the call."""
        ours = self.window, self.softcap, self.sinks, self.length
        return all(x is None for x in ours) and not (self.is_causal and self.mask is not None)

    @property
    def factor(self) -> Any:
        """Returns the scale, or its default."""
        return max(self.query.shape[-1], 1) ** -0.5 if self.scale is None else self.scale

    @property
    def batch_shape(self) -> Sizes:
        return _broadcast(*(operand.shape[:-3] for operand in self[:3])) or ()

    @property
    def heads(self) -> int:
        own = heads_of(self.query)
        return self.key_heads if own == 1 else own

    @property
    def key_heads(self) -> int:
        """Returns the fewest heads to which the key and the value can both be repeated."""
        of_key, of_value = heads_of(self.key), heads_of(self.value)
        return of_key if of_key == of_value else math.lcm(int(of_key), int(of_value))

    def shape_with(self, heads: int, *last: int) -> Sizes:
        """Returns a shape over the whole batch. It has no axis of heads if no operand does."""
        has_heads = any(len(operand.shape) > 2 for operand in self[:3])
        return (*self.batch_shape, heads, *last) if has_heads else last

    def row_shape(self, columns: int) -> Sizes:
        """Returns the shape of a tensor that has so many items for each query."""
        return self.shape_with(self.heads, self.query.shape[-2], columns)

    @property
    def out_shape(self) -> Sizes:
        return self.row_shape(self.value.shape[-1])

    @property
    def scores_shape(self) -> Sizes:
        return self.row_shape(self.key.shape[-2])

    def check(self, enable_gqa: bool) -> None:
        require_alike(LABEL, query=self.query, key=self.key, value=self.value)
        for name, tensor in self.tensors.items():
            if tensor.device != self.query.device:
                raise RuntimeError(
                    f"{LABEL}: expected all tensors on the same device, but query is on "
                    f"{self.query.device} and {_PUBLIC.get(name, name)} is on {tensor.device}"
                )
        if mismatch := self._mismatch(enable_gqa):
            query, key, value = (tuple(operand.shape) for operand in self[:3])
            raise RuntimeError(
                f"{LABEL}: query of shape {query}, key of shape {key} and value of shape {value} "
                f"do not fit: {mismatch}"
            )
        self._check_options()

    def _mismatch(self, enable_gqa: bool) -> str | None:
        query, key, value = operands = self[:3]
        if any(len(operand.shape) < 2 for operand in operands):
            return "each needs at least two axes"
        if query.shape[-1] != key.shape[-1]:
            return f"the head sizes are {query.shape[-1]} and {key.shape[-1]}"
        if key.shape[-2] != value.shape[-2]:
            return f"there are {key.shape[-2]} keys and {value.shape[-2]} values"
        if _broadcast(*(operand.shape[:-3] for operand in operands)) is None:
            return "the batch sizes do not broadcast"
        heads, *others = map(heads_of, operands)
        for other in others:
            divides = other == heads or (other > 0 and heads % other == 0)
            if enable_gqa and not divides:
                return f"{other} heads do not divide the query's {heads}"
        if not enable_gqa and _broadcast((heads,), *zip(others, strict=True)) is None:
            return f"they have {heads}, {others[0]} and {others[1]} heads, without enable_gqa"
        return None

    def _check_options(self) -> None:
        mask, sinks, length = self.mask, self.sinks, self.length
        if self.window is not None and self.window < 1:
            raise ValueError(f"{LABEL}: window must be 1 or more, but is {self.window}")
        if mask is not None and mask.dtype not in (torch.bool, torch.float32, self.query.dtype):
            raise RuntimeError(
                f"{LABEL}: attn_mask must be bool, float32 or the query's {self.query.dtype}, "
                f"but is {mask.dtype}"
            )
        require_broadcast(LABEL, "attn_mask", mask, self.scores_shape, "the scores'")
        if sinks is not None and (
            tuple(sinks.shape) != (self.heads,) or not sinks.dtype.is_floating_point
        ):
            raise RuntimeError(
                f"{LABEL}: sinks must be {self.heads} floats, one for each query head, but has "
                f"shape {tuple(sinks.shape)} and {sinks.dtype}"
            )
        if length is not None and length.dtype not in LENGTH_DTYPES:
            raise RuntimeError(f"{LABEL}: kv_length must hold integers, but is {length.dtype}")
        require_broadcast(LABEL, "kv_length", length, self.batch_shape, "the batch's")


LENGTH_DTYPES = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
_PUBLIC = {"mask": "attn_mask", "length": "kv_length"}


def heads_of(operand: Any) -> int:
    return operand.shape[-3] if len(operand.shape) > 2 else 1


def _broadcast(*shapes: Sequence[int]) -> Sizes | None:
    """Returns None if they do not broadcast. It takes symbolic sizes too."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                return None
    return tuple(result)
