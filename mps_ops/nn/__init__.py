"""Drop-in subclasses of torch.nn's layers."""

from mps_ops.nn.modules import Conv1d, Conv2d, ConvTranspose2d, Linear

__all__ = ["Conv1d", "Conv2d", "ConvTranspose2d", "Linear"]
