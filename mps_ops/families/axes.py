"""Folds tensors' axes into as few as their strides allow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mps_ops.codegen import parameters
from mps_ops.runtime.plan import Unsupported
from mps_ops.runtime.tensor_meta import TensorMeta


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each tensor


def merge_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[Axis]:
    """Merges the axes that are adjacent in every tensor, and returns them innermost first."""
    axes: list[Axis] = []
    for size, *steps in reversed(list(zip(shape, *strides, strict=True))):
        if size == 1:
            continue
        if axes and steps == [axes[-1].size * step for step in axes[-1].strides]:
            axes[-1] = Axis(axes[-1].size * size, axes[-1].strides)
        else:
            axes.append(Axis(size, tuple(steps)))
    return axes


def merged(tensor: TensorMeta, start: int, end: int) -> TensorMeta | None:
    """Returns the tensor with these axes merged, or None if their strides forbid it."""
    shape, strides = tensor.shape, tensor.strides
    axes = merge_axes(shape[start:end], strides[start:end])
    if len(axes) > 1:
        return None
    return tensor._replace(
        shape=(*shape[:start], math.prod(shape[start:end]), *shape[end:]),
        strides=(*strides[:start], axes[0].strides[0] if axes else 0, *strides[end:]),
    )


def require_few_axes(axes: Sequence[object], limit: int) -> None:
    if len(axes) > limit:
        raise Unsupported(f"the strides leave {len(axes)} separate axes, and we take {limit}")


def strided_axes(shape: Sequence[int], strides: Sequence[int]) -> tuple[object, ...]:
    """Returns the fields of struct Axes of kernels/strided.h."""
    axes = merge_axes(shape, strides)
    require_few_axes(axes, parameters.constant("strided.h", "MAX_AXES"))
    return len(axes), tuple(axis.size for axis in axes), tuple(axis.strides[0] for axis in axes)
