"""Provides drop-in subclasses of torch.nn's layers."""

from mps_ops.frontend.fuse import new_fused_module
from mps_ops.nn.modules import (
    Conv1d,
    Conv2d,
    ConvTranspose2d,
    GroupNorm,
    LayerNorm,
    Linear,
    RMSNorm,
)

__all__ = ["Conv1d", "Conv2d", "ConvTranspose2d", "GroupNorm", "LayerNorm", "Linear", "RMSNorm"]

_new_fused_module = new_fused_module  # Pickled models refer to this name.
del new_fused_module
