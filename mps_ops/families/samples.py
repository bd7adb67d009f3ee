"""Makes operands for kernels' self-tests."""

import math
from collections.abc import Sequence

import torch


def fenced_sample(
    shape: Sequence[int],
    dtype: torch.dtype,
    generator: torch.Generator,
    *,
    scale: float = 1.0,
    fence: int = 1,
) -> torch.Tensor:
    """Returns normal values with `fence` NaNs at both ends of each row, to expose an overrun."""
    *rows, length = shape
    whole = torch.full((*rows, length + 2 * fence), math.nan, dtype=dtype)
    values = torch.randn(tuple(shape), generator=generator, dtype=torch.float32) * scale
    return whole[..., fence : fence + length].copy_(values)
