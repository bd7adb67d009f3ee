"""Describes a pooling, and computes it with ATen.

That goes tap by tap, since ATen's own gradients are wrong in channels_last on a Mac.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_TAPS = 256  # of max pooling, which keeps each winner in a byte


class Axis(NamedTuple):
    size: int
    window: int
    stride: int
    padding: int
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def pooled(self) -> int:
        room = self.size + 2 * self.padding - self.span + (self.stride - 1) * self.ceil_mode
        count = room // self.stride + 1
        return count - (self.ceil_mode and (count - 1) * self.stride >= self.size + self.padding)

    @property
    def margins(self) -> tuple[int, int]:
        """Returns the padding before and after that holds every window."""
        end = (self.pooled - 1) * self.stride + self.span
        return self.padding, max(end - self.size - self.padding, 0)

    def taps(self) -> Iterator[slice]:
        for start in range(0, self.span, self.dilation):
            yield slice(start, start + (self.pooled - 1) * self.stride + 1, self.stride)

    def counts(self, counts_padding: bool, device: torch.device) -> Tensor:
        starts = torch.arange(self.pooled, device=device) * self.stride - self.padding
        margin = self.padding * counts_padding
        return (starts + self.window).clamp(max=self.size + margin) - starts.clamp(min=-margin)


class Pooling(NamedTuple):
    down: Axis
    across: Axis
    is_max: bool
    counts_padding: bool = True
    divisor: int | None = None

    def forward(self, input: Tensor) -> list[Tensor]:
        padded = self._padded(input, -math.inf if self.is_max else 0.0)
        taps = torch.stack([padded[..., y, x] for y, x in self._taps()])
        if not self.is_max:
            return [taps.sum(0) / self._divisors(input.device)]
        is_inside = self._padded(input.new_ones(input.shape[-2:]), 0.0) > 0
        inside = torch.stack([is_inside[y, x] for y, x in self._taps()])[:, None, None]
        wins = ((taps == taps.amax(0)) | taps.isnan()) & inside
        winners = wins.to(torch.uint8).argmax(0, keepdim=True)
        return [taps.take_along_dim(winners, 0)[0], winners[0].to(torch.uint8)]

    def backward(self, grad: Tensor, winners: Tensor | None = None) -> Tensor:
        blank = grad.new_zeros(*grad.shape[:2], self.down.size, self.across.size)
        sums = self._padded(blank, 0.0)
        shares = grad if self.is_max else grad / self._divisors(grad.device)
        for tap, (y, x) in enumerate(self._taps()):
            sums[..., y, x] += shares if winners is None else shares.where(winners == tap, 0)
        rows = sums.narrow(2, self.down.padding, self.down.size)
        return rows.narrow(3, self.across.padding, self.across.size)

    def _padded(self, images: Tensor, value: float) -> Tensor:
        wide = images.contiguous().to(torch.promote_types(images.dtype, torch.float32))
        return F.pad(wide, (*self.across.margins, *self.down.margins), value=value)

    def _taps(self) -> Iterator[tuple[slice, slice]]:
        return itertools.product(self.down.taps(), self.across.taps())

    def _divisors(self, device: torch.device) -> Tensor | int:
        down, across = (axis.counts(self.counts_padding, device) for axis in self[:2])
        return self.divisor or down[:, None] * across
