"""Sums over some axes: the gradient of a broadcast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mps_ops.families.loops.sum import plan_sum, summed_shapes
from mps_ops.ops.operator import Operator
from mps_ops.runtime import private_torch


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, axes: Sequence[int]) -> Any:
        ctx.shape = source.shape
        with private_torch.below_autograd():
            return _sum(source, axes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.expand(ctx.shape), None


_sum = Operator(
    schema="_sum(Tensor source, int[] axes) -> Tensor",
    label="sum",
    shapes=summed_shapes,
    reference=lambda source, axes: source.sum(axes, keepdim=True),
    planner=plan_sum,
    differentiable=_Sum.apply,
).register()


def sum_to_shape(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """Undoes the broadcast of `shape` to the gradient's shape."""
    leading = grad.dim() - len(shape)
    broadcast = [
        leading + i for i, n in enumerate(shape) if n == 1 and grad.shape[leading + i] != 1
    ]
    axes = [*range(leading), *broadcast]
    # Never a mere view: autograd would take it for a fresh tensor, and accumulate into it.
    return _sum(grad, axes).view(shape) if axes else grad
