"""Which kernel and which tile. Config fields may change between releases."""

from mps_ops.registry.choice import candidates
from mps_ops.registry.overrides import override

__all__ = ["candidates", "override"]
