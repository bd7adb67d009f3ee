"""Gives positions in a cache as views of a constant, which cost no launch and no copy."""

import functools

import torch
from torch import Tensor

from mps_ops.runtime.integers import power_of_two
from mps_ops.runtime.tensor_meta import LARGEST_ALIGNMENT_BYTES

_SHORTEST = 1024


def positions(start: int, count: int, device: torch.device) -> Tensor:
    return _ramp(power_of_two(max(start + count, _SHORTEST)), device, "positions")[
        start : start + count
    ]


def length(value: int, device: torch.device) -> Tensor:
    return _ramp(power_of_two(max(value + 1, _SHORTEST)), device, "lengths")[value]


@functools.lru_cache(maxsize=16)
def _ramp(size: int, device: torch.device, use: str) -> Tensor:
    """Every element has the same alignment, so one plan serves them all.

    Each use has its own, since a plan that writes checks tensors that share memory at each call.
    """
    with torch.inference_mode(False):
        spacing = LARGEST_ALIGNMENT_BYTES // torch.int64.itemsize
        return torch.arange(size, device="cpu").repeat_interleave(spacing).to(device)[::spacing]
