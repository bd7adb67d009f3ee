"""Lowers cross entropy, and joins it with the product that made its logits."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mps_ops.compiler.ir import nodes, shaping, traversal
from mps_ops.compiler.ir.cross_entropy import LinearCrossEntropy, Loss
from mps_ops.compiler.ir.matmul import Matmul
from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import KernelCall, Node, Pointwise, Scalar, Unfusable
from mps_ops.compiler.ir.quantized import QuantizedMatmul
from mps_ops.compiler.lowering.context import Context, FoundLoss
from mps_ops.compiler.lowering.matmuls import linear
from mps_ops.compiler.lowering.promotion import EXACT_IN_FLOAT32, cast
from mps_ops.compiler.lowering.reductions import contiguous_as, floating
from mps_ops.compiler.lowering.rounding import is_float_cast
from mps_ops.compiler.lowering.rules import lowers

REDUCTIONS = "mean", "sum", "none"


@lowers("F.cross_entropy", takes_context=True)
def _cross_entropy(
    context: Context,
    input: Node,
    target: Node,
    weight: Node | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Node:
    if input.rank > 2:
        input = shaping.permute(input, [0, *range(2, input.rank), 1])
    return _lowered(context, input, target, weight, reduction, Loss(ignore_index, label_smoothing))


@lowers("F.linear_cross_entropy", takes_context=True)
def linear_cross_entropy(
    context: Context,
    input: Node,
    linear_weight: Node,
    target: Node,
    linear_bias: Node | None = None,
    weight: Node | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    *,
    options: None = None,
) -> Node:
    if linear_weight.rank != 2:
        raise Unfusable(f"we take a weight of two axes, not one of shape {linear_weight.shape}")
    logits = linear(context, input, linear_weight, linear_bias)
    if context.autocast:
        logits, weight = cast(logits, torch.float32), weight and cast(weight, torch.float32)
    loss = Loss(-100 if ignore_index is None else ignore_index, label_smoothing, softcap=softcap)
    return _lowered(context, logits, target, weight, reduction, loss)


def _lowered(
    context: Context, logits: Node, target: Node, weight: Node | None, reduction: str, loss: Loss
) -> Node:
    """The classes lie along the last axis."""
    if target.dtype != torch.int64 or not logits.rank or target.shape != logits.shape[:-1]:
        raise Unfusable(f"we take class indices for {logits}, not {target} of {target.dtype}")
    classes = floating(logits).shape[-1]
    if not logits.numel or max(classes, abs(loss.ignore_index)) > EXACT_IN_FLOAT32:
        raise Unfusable(f"{logits} is empty, or its classes or ignore_index are past 2^24")
    if reduction not in REDUCTIONS or not 0 <= loss.label_smoothing <= 1:
        raise Unfusable(f"{reduction!r} or {loss.label_smoothing} is no setting of cross_entropy")
    if weight and (weight.shape, weight.dtype) != ((classes,), logits.dtype):
        raise Unfusable(f"{weight} of {weight.dtype} cannot weigh the classes of {logits}")
    rows, column = shaping.as_rows(logits), shaping.reshape(target, (target.numel, 1))
    weight = weight and shaping.unsqueeze(weight, 0)
    value = loss.of_rows(rows, column, weight)
    if reduction != "none":
        value = shaping.reduce("sum", value, [0])
    context.losses[value] = FoundLoss(rows, column, weight, loss)
    if reduction == "mean":
        value = value / loss.total_weight(column, weight)
    shape = target.shape if reduction == "none" else ()
    return contiguous_as(shaping.reshape(value, shape), logits.dtype)


class _Head(NamedTuple):
    call: KernelCall
    input_position: int
    views: list[tuple[Node, int]]  # from the call to the logits, each with its axis of classes
    loss: Loss


def join_heads(context: Context, roots: Sequence[Node]) -> dict[Node, Node]:
    """Takes each product whose logits go nowhere but into a loss."""
    if not context.losses:
        return {}
    graph, new, changes = traversal.ancestry(roots), dict[Node, Node](), {}
    users = traversal.users_in(graph)
    written = {target.storage for node in graph for target in node.overwritten}
    for end, found in context.losses.items():
        head = _head_behind(found.logits, found.loss)
        is_private = head and users[end] and traversal.leads_only_to(head.call, end, users, roots)
        if head and is_private and written.isdisjoint(x.storage for x in head.call.sources):
            changes[end] = functools.partial(_joined, head, found, new)
    return traversal.rewritten(roots, changes, new)


def _joined(head: _Head, found: FoundLoss, new: dict[Node, Node], own: Node) -> Node:
    operands = [new[source] for source in head.call.sources]
    input = operands[head.input_position]
    depth = input.shape[-1]
    for view, axis in head.views:
        shape = shaping.with_size(view.shape, axis, depth)
        is_strided = isinstance(view, nodes.StridedView)
        input = (
            shaping.strided_view(input, shape, view.axis_maps)  # type: ignore[attr-defined]
            if is_strided
            else shaping.reshape(input, shape)
        )
    operands[head.input_position] = input
    settings = len(operands), head.input_position, head.loss, isinstance(own, nodes.Reduce)
    operands += (new[node] for node in (found.target, found.weight) if node)
    return call_primitive(LinearCrossEntropy(head.call.primitive, *settings), *operands)[0]


def _head_behind(node: Node, loss: Loss) -> _Head | None:
    """Goes back through casts, views that keep each row whole, constant factors and a softcap."""
    views, axis = list[tuple[Node, int]](), 1
    while not isinstance(node, KernelCall):
        op = node.op if isinstance(node, Pointwise) else None
        tensors = [source for source in node.sources if not _is_constant(source)]
        if isinstance(node, nodes.View):
            views.insert(0, (node, axis))
            if (earlier := _axis_in_source(node, axis)) is None:
                return None
            axis = earlier
        elif op == "tanh" and loss.softcap is None and loss.scale:
            loss = loss._replace(softcap=loss.scale)
        elif op in ("mul", "truediv") and len(tensors) == 1:
            (number,) = (source.value for source in node.sources if isinstance(source, Scalar))
            if op == "truediv" and (tensors[0] is not node.sources[0] or not number):
                return None
            loss = loss._replace(scale=loss.scale * (number if op == "mul" else 1 / number))
        elif not is_float_cast(node):
            return None
        node = tensors[0]
    position = _input_position(node)
    return (
        _Head(node, position, views, loss)
        if position is not None and axis == node.rank - 1
        else None
    )


def _is_constant(node: Node) -> bool:
    return isinstance(node, Scalar) and node.position is None


def _axis_in_source(view: nodes.View, axis: int) -> int | None:
    source, size = view.sources[0], view.shape[axis]
    if not isinstance(view, nodes.StridedView):
        return source.rank - 1 if axis == view.rank - 1 and source.shape[-1:] == (size,) else None
    if view.detaches or nodes.AxisMap(axis) not in view.axis_maps:
        return None
    earlier = view.axis_maps.index(nodes.AxisMap(axis))
    return earlier if source.shape[earlier] == size else None


def _input_position(call: KernelCall) -> int | None:
    """Takes a product with one weight, and at most a bias for each class."""
    primitive = call.primitive
    if isinstance(primitive, QuantizedMatmul) and not primitive.transposed:
        weight, (_, *bias) = primitive.split(call.sources)
        position = len(weight.parts)
    elif isinstance(primitive, Matmul) and call.sources[1].rank == 2:
        position, bias = 0, list(call.sources[2:])
    else:
        return None
    return position if all(node.shape == call.shape[-1:] for node in bias) else None
