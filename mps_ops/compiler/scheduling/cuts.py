"""Finds the nodes that are stored whatever else happens, because a kernel must end there."""

from collections import defaultdict
from collections.abc import Sequence

from mps_ops.compiler.ir import nodes
from mps_ops.compiler.ir.nodes import KernelCall, Node

_DEEPEST_CHAIN = 100  # expansion recurses
_ALWAYS_STORED = KernelCall, nodes.Output, nodes.SliceStore, nodes.Updated, nodes.Partial


def first_cuts(graph: Sequence[Node], outputs: Sequence[Node]) -> set[Node]:
    """Returns the nodes to store, from a graph that has sources first."""
    cuts = set(outputs)
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in graph:
        for source in () if isinstance(node, nodes.Output | nodes.Updated) else node.sources:
            users[source].append(node)
        is_kept = isinstance(node, nodes.Pointwise) and node.op == "keep"
        if is_kept or isinstance(node, _ALWAYS_STORED):
            cuts.update([node, *node.overwritten])
        if isinstance(node, KernelCall):
            cuts.update(source.base for source in node.sources)
        elif isinstance(node, nodes.Gather):
            cuts.add(node.sources[0].base)
    depths: dict[Node, int] = {}
    for node in graph:
        inlined = (depths[source] for source in node.sources if source not in cuts)
        depths[node] = 1 + max(inlined, default=0)
        if depths[node] > _DEEPEST_CHAIN and node is node.base:
            cuts.add(node)
    calls = (node for node in graph if isinstance(node, KernelCall))
    cuts.update([_end_of_epilogue(call, users, cuts) for call in calls])
    return {node for node in cuts if not isinstance(node, nodes.Input)}


def _end_of_epilogue(call: Node, users: dict[Node, list[Node]], cuts: set[Node]) -> Node:
    """Returns the last node that all of the call's uses pass through, by pointwise work alone."""
    end: Node = call
    pending: set[Node] = {call}
    while pending:
        node = min(pending, key=lambda waiting: waiting.serial)
        pending.remove(node)
        if not pending and _is_worth_storing(node, end, call, is_shared=len(users[node]) > 1):
            end = node
        goes_on = all(_keeps_elements(user, call) for user in users[node])
        if not goes_on or (node in cuts and node is not call):
            break
        pending.update(users[node])
    return end


def _is_worth_storing(node: Node, earlier: Node, call: Node, *, is_shared: bool) -> bool:
    """Returns whether to store it in place of the earlier one. If wider, it must be shared."""
    if node is not node.base or node.kind != "float":
        return False
    is_copy = isinstance(node, nodes.Pointwise) and node.op == "copy" and node.sources[0] is earlier
    if is_copy and node.dtype.itemsize > earlier.dtype.itemsize:
        return False
    return is_shared or node.dtype.itemsize <= call.dtype.itemsize


def _keeps_elements(node: Node, call: Node) -> bool:
    return isinstance(node, nodes.Pointwise | nodes.View) and node.numel == call.numel
