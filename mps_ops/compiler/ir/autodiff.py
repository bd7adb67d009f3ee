"""Reverse-mode differentiation. A gradient is a graph like any other, so it is fused like one."""

import math
from collections.abc import Iterable, Mapping, Sequence

from mps_ops.compiler.ir import products, shaping
from mps_ops.compiler.ir.derivatives import DERIVATIVES
from mps_ops.compiler.ir.nodes import (
    AxisMap,
    Cat,
    Convolution,
    Matmul,
    Node,
    Pointwise,
    Reduce,
    Reshape,
    StridedView,
    ancestry,
    pointwise,
    stored_as,
    where,
)
from mps_ops.compiler.ir.split_reductions import spread_for
from mps_ops.families.conv.args import ConvArgs
from mps_ops.families.conv.problem import ConvPass


def dependents(wanted: Iterable[Node], roots: Iterable[Node]) -> set[Node]:
    """The nodes that autograd would say require a gradient."""
    found = set(wanted)
    for node in ancestry(roots):
        is_cut = node.kind != "float" or (isinstance(node, StridedView) and node.detaches)
        if not is_cut and not found.isdisjoint(node.sources):
            found.add(node)
    return found


def gradients(seeds: Mapping[Node, Node], wanted: Sequence[Node]) -> list[Node | None]:
    """`seeds` has the gradients of some nodes."""
    live = dependents(wanted, seeds)
    grads = {node: grad for node, grad in seeds.items() if node in live}
    for node in reversed(ancestry(seeds)):
        if node not in grads or not node.sources:
            continue
        for source, grad in zip(node.sources, _of_sources(node, grads[node]), strict=False):
            if grad is not None and source in live:
                grads[source] = grads[source] + grad if source in grads else grad
    return [grads.get(node) for node in wanted]


def _of_sources(node: Node, grad: Node) -> Sequence[Node | None]:
    if isinstance(node, Pointwise):
        return _of_pointwise(node, grad)
    if isinstance(node, Reduce):
        return [_of_reduce(node, grad)]
    if isinstance(node, StridedView):
        return [_of_strided_view(node, grad)]
    if isinstance(node, Reshape):
        return [shaping.reshape(grad, node.sources[0].shape)]
    if isinstance(node, Cat):
        sizes = [each.shape[node.axis] for each in node.sources]
        return [shaping.narrow(grad, node.axis, sum(sizes[:i]), n) for i, n in enumerate(sizes)]
    if isinstance(node, Matmul):
        return _of_matmul(node, stored_as(grad, node.dtype))
    assert isinstance(node, Convolution)
    return _of_convolution(node, stored_as(grad, node.dtype))


def _of_pointwise(node: Pointwise, grad: Node) -> list[Node | None]:
    found = DERIVATIVES[node.op](grad, node, *node.sources)
    pairs = zip([found] if isinstance(found, Node) else found, node.sources, strict=True)
    return [None if each is None else shaping.sum_to(each, source.shape) for each, source in pairs]


def _of_reduce(node: Reduce, grad: Node) -> Node:
    terms = node.sources[0]
    if node.op in ("sum", "offset"):  # whose centre is detached
        return shaping.expand(spread_for(node, grad), terms.shape)
    if node.op == "deviation":  # about the mean, whose own part is always zero
        return (terms - spread_for(node, node.sources[1])) * spread_for(node, grad * 2)
    ties = where(pointwise("eq", terms, node), 1, 0)
    return ties * (grad / shaping.reduce("sum", ties, node.axes))


def _of_strided_view(node: StridedView, grad: Node) -> Node:
    (source,) = node.sources
    picked = [axis_map.axis for axis_map in node.axis_maps]
    expanded = [axis for axis in range(node.rank) if axis not in picked and node.shape[axis] != 1]
    grad = shaping.reduce("sum", grad, expanded) if expanded else grad
    shape = [1 if axis is None else node.shape[axis] for axis in picked]
    inverse = [AxisMap(picked.index(axis) if axis in picked else None) for axis in range(node.rank)]
    grad = shaping.strided_view(grad, shape, inverse)
    for axis, (axis_map, size) in enumerate(zip(node.axis_maps, source.shape, strict=True)):
        grad = scattered(grad, axis, axis_map, size)
    return grad


def scattered(values: Node, axis: int, axis_map: AxisMap, size: int) -> Node:
    """Undoes a slice, with zeros in the gaps."""
    count = values.shape[axis]
    if axis_map.step > 1 and count > 1:
        spaced = shaping.pad(shaping.unsqueeze(values, axis + 1), axis + 1, 0, axis_map.step - 1)
        spaced = shaping.reshape(
            spaced, shaping.with_size(values.shape, axis, count * axis_map.step)
        )
        count = min(count * axis_map.step, size - axis_map.start)
        values = shaping.narrow(spaced, axis, 0, count)
    return (
        values
        if count == size
        else shaping.pad(values, axis, axis_map.start, size - axis_map.start - count)
    )


def _of_matmul(node: Matmul, grad: Node) -> list[Node]:
    left, right, *addend = node.sources

    def summed_product(first: Node, second: Node, operand: Node) -> Node:
        """In the operand's layout, or autograd copies."""
        if operand.rank == 2 and operand.strides[0] < operand.strides[1]:
            turned = map(shaping.transpose, (second, first, operand))
            return shaping.transpose(summed_product(*turned))
        if math.prod(operand.shape[:-2]) == 1 and first.shape[:-2] == second.shape[:-2]:
            # The batch joins k, and so is summed in float32.
            first, second = shaping.transpose(_rows(shaping.transpose(first))), _rows(second)
            return shaping.reshape(
                products.matmul(
                    first, second, prefer_aten_until_tuned=node.prefer_aten_until_tuned
                ),
                operand.shape,
            )
        return shaping.sum_to(
            products.matmul(first, second, prefer_aten_until_tuned=node.prefer_aten_until_tuned),
            operand.shape,
        )

    return [
        summed_product(grad, shaping.transpose(right), left),
        summed_product(shaping.transpose(left), grad, right),
        *(shaping.sum_to(grad, each.shape) for each in addend),
    ]


def _rows(matrices: Node) -> Node:
    return shaping.reshape(matrices, (math.prod(matrices.shape[:-1]), matrices.shape[-1]))


def _of_convolution(node: Convolution, grad: Node) -> list[Node]:
    call = node.call(*map(shaping.meta_of, node.sources))
    role, shape, spatial_axes = call.role, call.conv_shape(), call.spatial_axes
    if role is not ConvPass.WEIGHT_GRAD:
        grad = products.with_channels_adjacent(grad, spatial_axes)
    known = {role.source: node.sources[0], role.other: node.sources[1], role.result: grad}
    found = []
    for name in role.operands:
        (other,) = (each for each in ConvPass if each.result == name)
        derived = ConvArgs.on(other, shape, known[other.source], known[other.other], spatial_axes)
        layout = shaping.lies_channels_last(known[name])
        found.append(
            products.convolution(
                derived._replace(
                    channels_last=layout, prefer_aten_until_tuned=node.prefer_aten_until_tuned
                )
            )
        )
    for bias in node.sources[2:]:
        per_channel = (*bias.shape, *[1] * spatial_axes)
        found.append(shaping.reshape(shaping.sum_to(grad, per_channel), bias.shape))
    return found
