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
from mps_ops.nn.quantized import (
    QuantizedEmbedding,
    QuantizedLinear,
    TransposedLinear,
    new_quantized_module,
)

__all__ = [
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "RMSNorm",
]

# Pickled models refer to these names.
_new_fused_module = new_fused_module
_new_quantized_module = new_quantized_module
_TransposedLinear = TransposedLinear
del new_fused_module, new_quantized_module, TransposedLinear
