"""Drop-in subclasses of torch.nn's layers."""

from mps_ops.nn.modules import Linear

__all__ = ["Linear"]
