"""Describes one pass of attention to the registry."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

LARGEST_HEAD = 512
MOST_QUERIES_IN_DECODING = 8


class Pass(enum.Enum):
    """Each is a file in kernels/attention/."""

    FORWARD = "forward"
    QUERY_GRAD = "query_grad"
    KEY_VALUE_GRAD = "key_value_grad"
    MASK_GRAD = "mask_grad"


class Variant(NamedTuple):
    """A kernel is specialised on these, and on its tile. All else is read at run time."""

    which: Pass
    dtype: torch.dtype
    head_size: int
    value_size: int
    vectorized: bool = True  # whether 16-byte loads are possible along every operand's rows
    mask_dtype: torch.dtype | None = None
    has_softcap: bool = False
    sink_dtype: torch.dtype = torch.float32
    length_dtype: torch.dtype = torch.int64

    @property
    def held_sizes(self) -> tuple[int, ...]:
        """Returns the row lengths of the operands that a simdgroup keeps in registers."""
        both = self.head_size, self.value_size
        return both[:1] if self.which is Pass.FORWARD else both

    @property
    def summed_sizes(self) -> tuple[int, ...]:
        """Returns those of the results that it sums there."""
        return {
            Pass.FORWARD: (self.value_size,),
            Pass.QUERY_GRAD: (self.head_size,),
            Pass.KEY_VALUE_GRAD: (self.head_size, self.value_size),
            Pass.MASK_GRAD: (),
        }[self.which]


@dataclass(frozen=True)
class AttentionProblem:
    variant: Variant
    batch: int
    key_heads: int
    group: int  # the query heads that share a key head
    queries: int
    keys: int
    is_causal: bool = False
    window: int | None = None
    has_length: bool = False
    has_sinks: bool = False
    is_training: bool = False  # whether the log-sum-exp is kept, or used

    @property
    def dtype(self) -> torch.dtype:
        return self.variant.dtype

    @property
    def is_decoding(self) -> bool:
        return self.queries <= MOST_QUERIES_IN_DECODING

    @property
    def is_torchs(self) -> bool:
        """Says whether torch's own function can do the same, and no more is asked for."""
        has_both_masks = self.is_causal and self.variant.mask_dtype
        is_ours = self.window or self.has_length or self.has_sinks or self.variant.has_softcap
        return not (is_ours or has_both_masks or self.is_training)

    @property
    def behind(self) -> int:
        """Returns how many keys before its own position a query sees."""
        return min(self.queries + self.keys, self.window or 2**31) - 1

    @property
    def ahead(self) -> int:
        return 0 if self.is_causal else self.behind

    @property
    def owned_rows(self) -> int:
        """Returns how many rows of one key head the threadgroups divide among them."""
        return self.keys if self.variant.which is Pass.KEY_VALUE_GRAD else self.queries * self.group

    @property
    def interleaved_heads(self) -> int:
        """Returns how many key heads' threadgroups take turns. More would crowd the cache."""
        is_uneven = self.is_causal and not self.is_decoding
        return math.gcd(self.batch * self.key_heads, 8) if is_uneven else 1

    @property
    def visible_pairs(self) -> int:
        """Counts the scores of one head that are not hidden, with a full buffer and no mask."""
        position = (self.keys - self.queries) * self.has_length
        return self._pairs_below(position + self.ahead + 1) - self._pairs_below(
            position - self.behind
        )

    def _pairs_below(self, diagonal: int) -> int:
        """Counts the pairs in which the key's index is under the query's plus `diagonal`."""

        def ramp(end: int) -> int:
            """Sums min(max(x, 0), keys) over every x under `end`."""
            rising = min(max(end, 0), self.keys)
            return rising * (rising - 1) // 2 + max(end - self.keys, 0) * self.keys

        return ramp(self.queries + diagonal) - ramp(diagonal)

    @property
    def flops(self) -> int:
        columns = sum(self.variant.held_sizes) + sum(self.variant.summed_sizes)
        return 2 * self.batch * self.key_heads * self.group * self.visible_pairs * columns

    @property
    def features(self) -> list[str]:
        variant = self.variant
        present = {
            "causal": self.is_causal,
            "window": self.window,
            "mask": variant.mask_dtype,
            "softcap": variant.has_softcap,
            "sinks": self.has_sinks,
            "kv_length": self.has_length,
            "training": self.is_training and variant.which is Pass.FORWARD,
        }
        return [name for name in present if present[name]]

    def __str__(self) -> str:
        variant, dtype = self.variant, str(self.dtype).removeprefix("torch.")
        sizes = (
            f"B={self.batch} H={self.key_heads * self.group}/{self.key_heads} "
            f"L={self.queries} S={self.keys} D={variant.head_size}/{variant.value_size}"
        )
        return " ".join(["attention", variant.which.value, sizes, *self.features, dtype])
