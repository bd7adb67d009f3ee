"""Makes the nodes that work on tensors in memory: kernel calls, gathers and slice stores."""

import torch

from mps_ops.compiler.ir import layouts, nodes, shaping
from mps_ops.compiler.ir.nodes import KernelCall, Node, Primitive, Unfusable
from mps_ops.runtime.runtime_values import CallInt
from mps_ops.runtime.tensor_meta import dense_strides


def call_primitive(primitive: Primitive, *operands: Node) -> list[Node]:
    """Returns the results, followed by the new value of each operand that it mutates."""
    metas = primitive.meta(*map(shaping.meta_of, operands))
    first = metas[0] if metas else Node((0,), torch.float32, (1,), ())
    call = KernelCall(
        first.shape, first.dtype, first.strides, operands, primitive, tuple(metas[1:])
    )
    results = [call, *call.outputs][: len(metas)]
    updated = {base: _updated(call, base) for base in call.overwritten}
    mutated = (operands[position] for position in primitive.mutates)
    return [*results, *(shaping.viewed_again(view, updated[view.base]) for view in mutated)]


def slice_store(target: Node, values: Node, axis: int = 0, start: CallInt | None = None) -> Node:
    """Writes the values over the target, in place, and returns the new value of its base.

    For a constant slice, the target is a view. With a `start`, which is a run-time int, the values
    fill only a part of `axis`.
    """
    last_start = 0
    if start is not None:
        last_start = target.shape[axis] - values.shape[axis]
        if last_start < 0:
            raise Unfusable(f"{values} cannot be stored in {target}")
        target = shaping.narrow(target, axis, 0, values.shape[axis])
    return _stored(target, values, (), axis, last_start, start)


def index_store(target: Node, values: Node, axis: int, indices: Node) -> Node:
    """Does index_copy_, and returns the new value of the target's base."""
    along = shaping.reshape(indices, shaping.with_size((1,) * values.rank, axis, indices.numel))
    first = shaping.narrow(target, axis, 0, indices.numel)
    return _stored(first, values, (along,), axis, target.shape[axis] - 1)


def _stored(
    target: Node,
    values: Node,
    indices: tuple[Node, ...],
    axis: int,
    last_start: int,
    start: CallInt | None = None,
) -> Node:
    if values is not values.base or not values.sources or values.shape != target.shape:
        values = nodes.copy(shaping.expand(values, target.shape))  # so that a kernel can end here
    sources = values, target, *indices
    store = nodes.SliceStore(
        target.shape, target.dtype, target.strides, sources, axis, last_start, start
    )
    return _updated(store, target.base)


def _updated(writer: Node, base: Node) -> Node:
    return nodes.Updated(base.shape, base.dtype, base.strides, (writer, base))


def gather(table: Node, indices: Node, axis: int, padding_row: int | None = None) -> Node:
    if indices.kind != "long" or indices.rank != table.rank or not table.shape[axis]:
        raise Unfusable(f"{indices} of {indices.dtype} cannot index axis {axis} of {table}")
    shape = layouts.broadcast_shape(shaping.with_size(table.shape, axis, 1), indices.shape)
    return nodes.Gather(
        shape, table.dtype, dense_strides(shape), (table, indices), axis, padding_row
    )
