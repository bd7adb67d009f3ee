"""Computes nodes with ATen: for fallbacks, and for views that autograd must see."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mps_ops.codegen.operations import OPERATIONS, reduce_in_torch
from mps_ops.compiler.ir import nodes
from mps_ops.compiler.ir.nodes import Node, StridedView, View
from mps_ops.families.conv.reference import reference
from mps_ops.families.gemm.reference import multiply_rows


def evaluate(
    roots: Sequence[Node],
    known: Mapping[Node, Tensor],
    floats: Sequence[float],
    device: torch.device,
) -> list[Tensor]:
    """Each result is fresh, with its node's dtype and strides."""
    values = values_of(roots, known, floats, device)
    return [blank_for(root, device).copy_(value) for root, value in zip(roots, values, strict=True)]


def values_of(
    roots: Sequence[Node],
    known: Mapping[Node, Tensor],
    floats: Sequence[float],
    device: torch.device,
) -> list[Tensor]:
    values = dict(known)
    for node in nodes.ancestry(roots, known.__contains__):
        if node not in known:
            values[node] = _value(node, [values[each] for each in node.sources], floats, device)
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
    if isinstance(node, nodes.Product):
        return product(node, *(each.to(node.dtype) for each in operands))
    operands = [each.float() if each.is_floating_point() else each for each in operands]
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
    slices = [reduce_in_torch(node.op, (-1,), each) for each in rows.tensor_split(count, -1)]
    return torch.cat(slices, -1).view(*kept, count)


def product(node: nodes.Product, *operands: Tensor) -> Tensor:
    if isinstance(node, nodes.Convolution):
        return reference(node.call(*operands))[0]
    left, right, *addend = operands
    if addend and right.dim() == 2 and addend[0].shape == right.shape[1:]:
        return multiply_rows(left, right, addend[0])
    return sum(addend, left @ right)


def view_of(node: Node, base: Tensor) -> Tensor:
    return _viewed(node, view_of(node.sources[0], base)) if isinstance(node, View) else base


def _viewed(node: View, source: Tensor) -> Tensor:
    if not isinstance(node, StridedView):
        return source.reshape(node.shape)
    for index, (axis, start, step) in enumerate(node.axis_maps):
        count = 1 if axis is None else node.shape[axis]
        if count != source.shape[index]:
            source = source[(*[slice(None)] * index, slice(start, start + count * step, step))]
    picked = [axis_map.axis for axis_map in node.axis_maps]
    order = sorted(range(len(picked)), key=lambda index: picked[index] or 0)
    shape = [size if axis in picked else 1 for axis, size in enumerate(node.shape)]
    result = source.permute(order).view(shape).expand(node.shape)
    return result.detach() if node.detaches else result
