"""Each class keeps its parent's name and state, and changes only forward."""

import torch
from torch import Tensor

from mps_ops import functional
from mps_ops.ops.linear import cautious_linear
from mps_ops.registry.rules import LEAST_SIDE_FOR_STOCK
from mps_ops.runtime.private_torch import fast_call

_cautious_linear = fast_call(cautious_linear)


class Linear(torch.nn.Linear):
    """torch.nn.Linear on our kernels."""

    __module__ = "mps_ops.nn"  # what pickles store, wherever this class may move

    def forward(self, input: Tensor) -> Tensor:
        is_small = min(self.in_features, self.out_features) < LEAST_SIDE_FOR_STOCK
        if is_small or torch.compiler.is_exporting():  # a saved program holds public names only
            return functional.linear(input, self.weight, self.bias)
        return _cautious_linear(input, self.weight, self.bias, None, "none")


REPLACEMENTS: dict[type[torch.nn.Module], type[torch.nn.Module]] = {torch.nn.Linear: Linear}
