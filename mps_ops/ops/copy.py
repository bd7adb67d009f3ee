"""A contiguous copy, as an operator that a backward pass can call."""

from typing import Any

import torch
from torch import Tensor

from mps_ops.families.loops.copy import plan_copy
from mps_ops.ops.operator import Operator
from mps_ops.runtime import private_torch


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor) -> Any:
        with private_torch.below_autograd():
            return dense(source)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


dense = Operator(
    schema="_dense(Tensor source) -> Tensor",
    label="copy",
    shapes=lambda source: [source.shape],
    reference=lambda source: source.clone(memory_format=torch.contiguous_format),
    planner=plan_copy,
    differentiable=_Dense.apply,
).register()
