"""Chooses the kernel and the tile for each call. Config fields may change between releases."""

from mps_ops.registry.overrides import override
from mps_ops.registry.selection import candidates

__all__ = ["candidates", "override"]
