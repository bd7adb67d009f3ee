"""Describes a tensor as a planner sees it, with everything but its values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter  # the types that override no operator
LARGEST_ALIGNMENT_BYTES = 32  # four elements of 8 bytes, as in csrc/call.h


class TensorMeta(NamedTuple):
    slot: int
    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment_bytes: int = LARGEST_ALIGNMENT_BYTES  # a power of two that divides its offset

    @classmethod
    def of(cls, tensor: torch.Tensor, slot: int = 0) -> "TensorMeta":
        offset_bytes = int(tensor.storage_offset()) * tensor.element_size()
        alignment_bytes = math.gcd(offset_bytes, LARGEST_ALIGNMENT_BYTES)
        return cls(
            slot, tensor.device, tensor.dtype, tuple(tensor.shape), tensor.stride(), alignment_bytes
        )

    @property
    def alignment(self) -> int:
        """The alignment, counted in elements."""
        return self.alignment_bytes // self.dtype.itemsize

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Returns the number of elements from its first to its last."""
        if self.numel == 0:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        """The size in bytes, with each broadcast element counted once."""
        return min(self.numel, self.span) * self.dtype.itemsize

    @property
    def may_repeat_elements(self) -> bool:
        """Says whether two indices may name one element, as they do in an expanded tensor."""
        span = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < span:
                return self.numel > 0
            span += (size - 1) * stride
        return False

    def transposed(self) -> "TensorMeta":
        *outer, rows, columns = self.shape
        *outer_strides, row_stride, column_stride = self.strides
        return self._replace(
            shape=(*outer, columns, rows), strides=(*outer_strides, column_stride, row_stride)
        )

    def permuted(self, *order: int) -> "TensorMeta":
        shape = tuple(self.shape[axis] for axis in order)
        return self._replace(shape=shape, strides=tuple(self.strides[axis] for axis in order))

    def unsqueezed(self, axis: int) -> "TensorMeta":
        axis %= len(self.shape) + 1
        return self._replace(
            shape=(*self.shape[:axis], 1, *self.shape[axis:]),
            strides=(*self.strides[:axis], 0, *self.strides[axis:]),
        )

    def expanded(self, shape: Sequence[int]) -> "TensorMeta":
        own = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=tuple(shape), strides=(0,) * (len(shape) - len(own)) + (*own,))


def dense_strides(shape: Sequence[int], channels_last: bool = False) -> tuple[int, ...]:
    """Returns strides with no gaps. The channels are the third axis from the end."""
    innermost_first = list(reversed(range(len(shape))))
    if channels_last:
        innermost_first.insert(0, innermost_first.pop(2))
    strides = [0] * len(shape)
    step = 1
    for axis in innermost_first:
        strides[axis] = step
        step = step * max(shape[axis], 1)
    return tuple(strides)


def is_channels_last(tensor: torch.Tensor | TensorMeta) -> bool:
    """Reads the strides as torch does, so that our results have the layout of ATen's."""
    if len(tensor.shape) != 4:
        return False
    strides = tensor.strides if isinstance(tensor, TensorMeta) else tensor.stride()
    covered = strides[1]
    for axis in 1, 3, 2:
        if strides[axis] < covered:
            return False
        covered = strides[axis] * tensor.shape[axis]
    # Where all three are of size 1 and of one stride, torch takes it for contiguous.
    return bool(0 < strides[1] < covered <= strides[0])
