"""Finds base + scale * (input @ down) @ up, as LoRA writes it, and makes that one kernel call."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from mps_ops.compiler.ir import layouts, nodes, shaping, traversal
from mps_ops.compiler.ir.low_rank import LowRankUpdate
from mps_ops.compiler.ir.matmul import Matmul
from mps_ops.compiler.ir.memory import call_primitive
from mps_ops.compiler.ir.nodes import KernelCall, Node, Pointwise, Scalar
from mps_ops.compiler.lowering.rounding import is_float_cast
from mps_ops.families.low_rank.update import MOST_RANK
from mps_ops.runtime.tensor_meta import dense_strides

_Users = dict[Node, list[Node]]


class _Update(NamedTuple):
    end: Node  # the sum, or the last cast of it
    base: Node
    scale: float
    first: Node  # the two products
    second: Node

    def rewritten(self, new: dict[Node, Node], own: Node) -> Node:
        inner, base = self.first.dtype, new[self.base]
        input, *weights = (new[node] for node in (*self.first.sources, self.second.sources[1]))
        uncast = [_weight_before_casts(weight, inner) for weight in weights]
        weights = uncast if uncast[0].dtype == uncast[1].dtype else weights
        input = nodes.stored_as(_before_casts(input, inner), strides=dense_strides(input.shape))
        result = call_primitive(LowRankUpdate(self.scale, inner, own.dtype), input, *weights, base)
        result[0].is_exact = own.is_exact
        return result[0]


def fuse_updates(roots: Sequence[Node]) -> dict[Node, Node]:
    new: dict[Node, Node] = {}
    changes = {found.end: functools.partial(found.rewritten, new) for found in _updates(roots)}
    return traversal.rewritten(roots, changes, new)


def first_products(roots: Sequence[Node]) -> set[Node]:
    return {found.first for found in _updates(roots)}


def _updates(roots: Sequence[Node]) -> Iterator[_Update]:
    graph = traversal.ancestry(roots)
    if not any(map(_has_low_rank, graph)):
        return
    users = traversal.users_in(graph)
    for root in roots:
        users[root].append(root)
    written = {target.storage for node in graph for target in node.overwritten}
    for node in graph:
        if isinstance(node, Pointwise) and node.op == "add" and node.kind == "float":
            left, right = node.sources
            found = _update_in(node, left, right, users) or _update_in(node, right, left, users)
            # Its reads move to the sum, and so must not be of anything that is written.
            if found and written.isdisjoint(
                x.storage for x in (*found.first.sources, *found.second.sources)
            ):
                yield found


def _update_in(total: Node, base: Node, term: Node, users: _Users) -> _Update | None:
    second, scale = _behind_casts(term, users), 1.0
    if isinstance(second, Pointwise) and second.op == "mul" and len(users[second]) == 1:
        for product, factor in second.sources, second.sources[::-1]:
            if isinstance(factor, Scalar) and factor.position is None:
                second, scale = _behind_casts(product, users), factor.value
    if not _is_private_product(second, users) or not base.shape == second.shape == total.shape:
        return None
    first = _behind_casts(second.sources[0], users)
    if not _is_private_product(first, users) or first.dtype != second.dtype:
        return None
    (k, rank), n = first.sources[1].shape, total.shape[-1]
    end = total
    while len(users[end]) == 1 and _narrows(users[end][0], end):
        end = users[end][0]
    is_dense = layouts.same_layout(end.shape, end.strides, dense_strides(end.shape))
    is_low = 0 < rank <= min(MOST_RANK, k, n) and total.numel
    return _Update(end, base, scale, first, second) if is_dense and is_low else None


def _has_low_rank(node: Node) -> bool:
    """Says whether it may be the second product, which most graphs lack."""
    if not (isinstance(node, KernelCall) and isinstance(node.primitive, Matmul)):
        return False
    hidden = node.sources[0]
    return hidden.shape[-1] <= MOST_RANK and (
        isinstance(hidden, KernelCall) or is_float_cast(hidden)
    )


def _narrows(user: Node, node: Node) -> bool:
    return user is not node and is_float_cast(user) and user.dtype.itemsize <= node.dtype.itemsize


def _is_private_product(node: Node, users: _Users) -> bool:
    is_product = isinstance(node, KernelCall) and isinstance(node.primitive, Matmul)
    is_plain = is_product and len(node.sources) == 2 and node.sources[1].rank == 2
    return is_plain and len(users[node]) == 1


def _behind_casts(node: Node, users: _Users) -> Node:
    while is_float_cast(node) and len(users[node]) == 1:
        node = node.sources[0]
    return node


def _before_casts(operand: Node, inner: torch.dtype) -> Node:
    """Returns the narrowest version that gives the same once the kernel has rounded it."""
    found = node = operand
    while is_float_cast(node) and node.dtype in (inner, torch.float32):
        node = node.sources[0]
        found = node if node.dtype.itemsize <= found.dtype.itemsize else found
    return found


def _weight_before_casts(weight: Node, inner: torch.dtype) -> Node:
    """Returns a parameter's own memory, if autocast alone has made a copy of it."""
    cast = weight.base
    if (
        not is_float_cast(cast)
        or cast.dtype != inner
        or not isinstance(cast.sources[0], nodes.Input)
    ):
        return weight
    return shaping.viewed_again(weight, cast.sources[0])
