"""Each class keeps its parent's name and state, and changes only forward."""

import torch
from torch import Tensor

from mps_ops import functional


class Linear(torch.nn.Linear):
    """torch.nn.Linear on our kernels."""

    __module__ = "mps_ops.nn"  # what pickles store, wherever this class may move

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


REPLACEMENTS: dict[type[torch.nn.Module], type[torch.nn.Module]] = {torch.nn.Linear: Linear}
