"""Computes nodes with ATen: for fallbacks, and for views that autograd must see."""

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from mps_ops.codegen.operations import OPERATIONS, reduce_in_torch
from mps_ops.compiler.ir import layouts, nodes, traversal
from mps_ops.compiler.ir.nodes import KernelCall, Node, SliceStore, StridedView, View
from mps_ops.runtime.runtime_values import CallFloat, CallInt


def evaluate(
    roots: Sequence[Node],
    known: Mapping[Node, Tensor],
    floats: Sequence[float],
    device: torch.device,
) -> list[Tensor]:
    """Returns a fresh tensor for each root, with the root's dtype and strides."""
    values = values_of(roots, known, floats, device)
    return [blank_for(root, device).copy_(value) for root, value in zip(roots, values, strict=True)]


def values_of(
    roots: Sequence[Node],
    known: Mapping[Node, Tensor],
    floats: Sequence[float],
    device: torch.device,
    ints: Sequence[int] = (),
) -> list[Tensor]:
    """Returns each root's value in any layout, by operations that autograd and vmap can see."""
    values = dict(known)
    results: dict[Node, Sequence[Tensor]] = {}
    for node in traversal.ancestry(roots, known.__contains__):
        if node in known:
            continue
        if isinstance(node, KernelCall) and not node.is_empty:
            operands = (values[source].to(source.dtype) for source in node.sources)
            results[node] = results_of(node, operands, floats, ints)
            values[node] = results[node][0]
        elif isinstance(node, nodes.Output):
            values[node] = results[node.sources[0]][node.index]
        else:
            values[node] = _value(node, [values[source] for source in node.sources], floats, device)
    return [values[root].to(root.dtype) for root in roots]


def blank_for(node: Node, device: torch.device) -> Tensor:
    return torch.empty_strided(node.shape, node.strides, dtype=node.dtype, device=device)


def _value(
    node: Node, operands: list[Tensor], floats: Sequence[float], device: torch.device
) -> Tensor:
    if isinstance(node, nodes.Input) or node.numel == 0:  # so nothing that counts is read from it
        return torch.zeros((), dtype=node.dtype, device=device).expand(node.shape)
    if isinstance(node, View):
        return _viewed(node, operands[0])
    if isinstance(node, nodes.Scalar) and node.position is not None:
        return torch.tensor(floats[node.position], dtype=torch.float32, device=device)
    if isinstance(node, nodes.Scalar | nodes.Literal):
        return torch.tensor(node.value, dtype=torch.float64).to(node.dtype).to(device)
    if isinstance(node, nodes.Position):
        return torch.arange(node.numel, dtype=torch.float32, device=device)
    if isinstance(node, nodes.Gather):
        table, indices = operands
        return table.take_along_dim(indices.long().clamp(0, table.shape[node.axis] - 1), node.axis)
    operands = [x.float() if x.is_floating_point() else x for x in operands]
    if isinstance(node, nodes.Reduce):
        return reduce_in_torch(node.op, node.axes, *operands)
    if isinstance(node, nodes.Partial):
        return _partial(node, operands[0])
    if isinstance(node, nodes.Cat):
        return torch.cat(operands, node.axis)
    if isinstance(node, nodes.Pointwise) and node.op in OPERATIONS:
        result: Tensor = OPERATIONS[node.op].reference(*operands)
        return result
    return operands[0]


def _partial(node: nodes.Partial, terms: Tensor) -> Tensor:
    *kept, count = node.shape
    rows = terms.movedim(node.axes, tuple(range(-len(node.axes), 0))).flatten(-len(node.axes))
    slices = [reduce_in_torch(node.op, (-1,), part) for part in rows.tensor_split(count, -1)]
    return torch.cat(slices, -1).view(*kept, count)


def results_of(
    call: KernelCall, operands: Iterable[Tensor], floats: Sequence[float], ints: Sequence[int]
) -> Sequence[Tensor]:
    """Runs a primitive's reference, with the values of its run-time numbers."""
    primitive = copy.copy(call.primitive)
    for name, value in vars(call.primitive).items():
        if isinstance(value, CallFloat | CallInt):
            vars(primitive)[name] = (ints if isinstance(value, CallInt) else floats)[value.position]
    return primitive.reference(*operands)


def laid_out(tensor: Tensor, node: Node) -> Tensor:
    """Returns the tensor, or a copy, with exactly the node's dtype and strides, and no offset."""
    is_alike = layouts.same_layout(node.shape, node.strides, tensor.stride())
    if is_alike and tensor.dtype == node.dtype and not tensor.storage_offset():
        return tensor.as_strided(node.shape, node.strides)  # along axes of size 1 too
    return blank_for(node, tensor.device).copy_(tensor)


def store(
    node: SliceStore, buffer: Tensor, values: Mapping[Node, Tensor], ints: Sequence[int]
) -> None:
    """Does a SliceStore's work on the tensor that holds its target."""
    stored, _, *indices = node.sources
    offset = buffer.storage_offset() + node.offset
    if indices:
        shape = (*node.shape[: node.axis], node.last_start + 1, *node.shape[node.axis + 1 :])
        whole = buffer.as_strided(shape, node.strides, offset)
        whole.index_copy_(node.axis, values[indices[0]].flatten(), values[stored].to(whole.dtype))
        return
    if node.start:
        offset += min(max(ints[node.start.position], 0), node.last_start) * node.strides[node.axis]
    buffer.as_strided(node.shape, node.strides, offset).copy_(values[stored])


def calls_for(view: View) -> list[tuple[Callable[..., Tensor], tuple[object, ...]]]:
    """Returns the methods, with their arguments, that make the view out of its source."""
    if not isinstance(view, StridedView):
        return [(Tensor.reshape, (view.shape,))]
    calls: list[tuple[Callable[..., Tensor], tuple[object, ...]]] = []
    picked = [axis_map.axis for axis_map in view.axis_maps]
    counts = [1 if axis is None else view.shape[axis] for axis in picked]
    if counts != list(view.sources[0].shape):
        pairs = zip(view.axis_maps, counts, strict=True)
        key = tuple(slice(start, start + count * step, step) for (_, start, step), count in pairs)
        calls.append((operator.getitem, (key,)))
    order = sorted(range(len(picked)), key=lambda index: picked[index] or 0)
    if order != sorted(order):
        calls.append((Tensor.permute, (tuple(order),)))
    shape = tuple(size if axis in picked else 1 for axis, size in enumerate(view.shape))
    if not calls or shape != tuple(counts[index] for index in order):
        calls.append((Tensor.view, (shape,)))
    if shape != view.shape:
        calls.append((Tensor.expand, (view.shape,)))
    return [*calls, (Tensor.detach, ())] if view.detaches else calls


def _viewed(view: View, tensor: Tensor) -> Tensor:
    for method, args in calls_for(view):
        tensor = method(tensor, *args)
    return tensor
