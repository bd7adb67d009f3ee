"""Makes views, concatenations and reductions."""

import math
from collections.abc import Iterable, Sequence

import torch

from mps_ops.compiler.ir import layouts
from mps_ops.compiler.ir.layouts import Sizes
from mps_ops.compiler.ir.nodes import (
    AxisMap,
    Cat,
    Node,
    Reduce,
    Reshape,
    StridedView,
    Unfusable,
    View,
    copy,
    literal,
    pointwise,
    scalar,
)
from mps_ops.runtime.tensor_meta import TensorMeta, dense_strides, is_channels_last

_PARTS_OF_A_CAT = 16  # more are nested, so that a kernel can be cut between them


def strided_view(
    source: Node, shape: Sequence[int], axis_maps: Sequence[AxisMap], detaches: bool = False
) -> Node:
    strides = [0] * len(shape)
    for axis_map, step in zip(axis_maps, source.strides, strict=True):
        if axis_map.axis is not None:
            strides[axis_map.axis] = step * axis_map.step
    return StridedView(
        tuple(shape), source.dtype, tuple(strides), (source,), tuple(axis_maps), detaches
    )


def detach(source: Node) -> Node:
    return strided_view(source, source.shape, list(map(AxisMap, range(source.rank))), detaches=True)


def permute(source: Node, axes: Sequence[int]) -> Node:
    axis_maps = [AxisMap(axes.index(axis)) for axis in range(source.rank)]
    return strided_view(source, [source.shape[axis] for axis in axes], axis_maps)


def transpose(source: Node, first: int = -2, second: int = -1) -> Node:
    axes = list(range(source.rank))
    axes[first], axes[second] = axes[second], axes[first]
    return permute(source, axes)


def narrow(source: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    axis_maps = list(map(AxisMap, range(source.rank)))
    axis_maps[axis] = AxisMap(axis, start, step)
    return strided_view(source, with_size(source.shape, axis, count), axis_maps)


def expand(source: Node, shape: Sequence[int]) -> Node:
    if layouts.broadcast_shape(source.shape, tuple(shape)) != tuple(shape):
        raise Unfusable(f"the shape {source.shape} does not expand to {tuple(shape)}")
    own = enumerate(source.shape, len(shape) - source.rank)
    return strided_view(
        source, shape, [AxisMap(axis if size == shape[axis] else None) for axis, size in own]
    )


def reshape(source: Node, shape: Sequence[int]) -> Node:
    """Returns a view, which is of a contiguous copy if the strides allow no other."""
    shape = tuple(shape)
    if math.prod(shape) != source.numel or min(shape, default=0) < 0:
        raise Unfusable(f"the shape {shape} does not hold the elements of {source.shape}")
    strides = layouts.view_strides(source.shape, source.strides, shape)
    if strides is None:
        source, strides = copy(source, strides=dense_strides(source.shape)), dense_strides(shape)
    return Reshape(shape, source.dtype, strides, (source,))


def as_rows(source: Node) -> Node:
    return reshape(source, (math.prod(source.shape[:-1]), source.shape[-1]))


def unsqueeze(source: Node, axis: int) -> Node:
    axis %= source.rank + 1
    return reshape(source, (*source.shape[:axis], 1, *source.shape[axis:]))


def without_axes(source: Node, axes: Iterable[int]) -> Node:
    dropped = set(axes)
    return reshape(source, [n for axis, n in enumerate(source.shape) if axis not in dropped])


def viewed_again(view: Node, base: Node) -> Node:
    """Returns the same view of another base."""
    if not isinstance(view, View):
        return base
    source = viewed_again(view.sources[0], base)
    if isinstance(view, StridedView):
        return strided_view(source, view.shape, view.axis_maps, view.detaches)
    return reshape(source, view.shape)


def scattered(view: StridedView, values: Node) -> Node:
    """Inverts a view: returns its source's shape, with the values where it lies and 0 elsewhere."""
    picked = [axis_map.axis for axis_map in view.axis_maps]
    shape = [1 if axis is None else view.shape[axis] for axis in picked]
    inverse = [AxisMap(picked.index(axis) if axis in picked else None) for axis in range(view.rank)]
    values = strided_view(values, shape, inverse)
    for axis, (_, start, step) in enumerate(view.axis_maps):
        count, size = shape[axis], view.sources[0].shape[axis]
        if step > 1 and count > 1:
            spaced = pad(unsqueeze(values, axis + 1), axis + 1, 0, step - 1)
            spaced = reshape(spaced, with_size(values.shape, axis, count * step))
            count = min(count * step, size - start)
            values = narrow(spaced, axis, 0, count)
        if count != size:
            values = pad(values, axis, start, size - start - count)
    return values


def with_size(shape: Sizes, axis: int, size: int) -> Sizes:
    return (*shape[:axis], size, *shape[axis + 1 :])


def meta_of(node: Node) -> TensorMeta:
    """Describes a node to the checks and planners of the families."""
    return TensorMeta(0, torch.device("mps"), node.dtype, node.shape, node.strides)


def lies_channels_last(node: Node) -> bool:
    return is_channels_last(meta_of(node))


def cat(parts: Sequence[Node], axis: int, dtype: torch.dtype) -> Node:
    if len({with_size(part.shape, axis, 0) for part in parts}) > 1:
        raise Unfusable(f"the shapes {[part.shape for part in parts]} differ off axis {axis}")
    if len(parts) > _PARTS_OF_A_CAT:
        half = len(parts) // 2
        parts = [cat(parts[:half], axis, dtype), cat(parts[half:], axis, dtype)]
    shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    laid_out = [part for part in parts if any(part.strides)]
    strides = dense_strides(shape, bool(laid_out) and all(map(lies_channels_last, laid_out)))
    return Cat(shape, dtype, strides, tuple(parts), axis)


def pad(source: Node, axis: int, before: int, after: int, value: Node | None = None) -> Node:
    value = literal(0, source.dtype) if value is None else value
    ends = [expand(value, with_size(source.shape, axis, size)) for size in (before, after)]
    return cat([ends[0], source, ends[1]], axis, source.dtype)


def reduce(op: str, source: Node, axes: Iterable[int], *centre: Node) -> Node:
    axes = tuple(sorted(axes))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
    strides = layouts.strides_in(source.order, shape)
    node = Reduce(shape, torch.float32, strides, (source, *centre), op, axes)
    if node.extent:
        return node
    if op in ("max", "min"):
        raise Unfusable(f"an empty axis has no {op}")
    return pointwise("first", expand(literal(0), shape), node)


def count_along(source: Node, axes: Iterable[int]) -> int:
    return math.prod(source.shape[axis] for axis in axes)


def mean(source: Node, axes: Sequence[int]) -> Node:
    return reduce("sum", source, axes) / scalar(count_along(source, axes))


def sum_to(source: Node, shape: Sizes) -> Node:
    """Undoes a broadcast."""
    if source.shape == shape:
        return source
    padded = (1,) * (source.rank - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != source.shape[axis]]
    return reshape(reduce("sum", source, axes) if axes else source, shape)
