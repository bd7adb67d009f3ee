"""What `load` asks of a checkpoint, whatever its files are."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from mps_ops.families.quantized.formats import PackedWeight


class Checkpoint(ABC):
    """Each name is the model's own for a parameter or a buffer."""

    config: Any
    dtype: torch.dtype  # that the model takes by default
    is_plain: bool  # whether transformers can load it by itself

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def read(self, name: str, inputs: int) -> Tensor | PackedWeight:
        """Returns it on the CPU. If it is a layer's weight, that layer has so many `inputs`."""

    def check(self, model: Any) -> None:  # noqa: B027
        """Raises if the model that its config makes is not the one that was stored."""
