"""The nodes that are stored whatever else happens, because a kernel must end there."""

from collections import defaultdict
from collections.abc import Sequence

from mps_ops.compiler.ir import nodes
from mps_ops.compiler.ir.nodes import Node, Product

_DEEPEST_CHAIN = 100  # expansion recurses


def first_cuts(graph: Sequence[Node], outputs: Sequence[Node]) -> set[Node]:
    """`graph` has sources first."""
    cuts = set(outputs)
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in graph:
        for source in node.sources:
            users[source].append(node)
        if isinstance(node, Product):
            cuts.update([node], (each.base for each in node.sources))
        elif isinstance(node, nodes.Partial) or (
            isinstance(node, nodes.Pointwise) and node.op == "keep"
        ):
            cuts.add(node)
    depths: dict[Node, int] = {}
    for node in graph:
        depths[node] = 1 + max(
            (depths[each] for each in node.sources if each not in cuts), default=0
        )
        if depths[node] > _DEEPEST_CHAIN and node is node.base:
            cuts.add(node)
    cuts.update(
        [_end_of_epilogue(node, users, cuts) for node in graph if isinstance(node, Product)]
    )
    return {node for node in cuts if not isinstance(node, nodes.Input)}


def _end_of_epilogue(product: Product, users: dict[Node, list[Node]], cuts: set[Node]) -> Node:
    """The last node that all of the product's uses pass through, by pointwise work alone."""
    end: Node = product
    pending: set[Node] = {product}
    while pending:
        node = min(pending, key=lambda each: each.serial)
        pending.remove(node)
        if not pending and _is_worth_storing(node, end, product, is_shared=len(users[node]) > 1):
            end = node
        goes_on = all(_keeps_elements(each, product) for each in users[node])
        if not goes_on or (node in cuts and node is not product):
            break
        pending.update(users[node])
    return end


def _is_worth_storing(node: Node, earlier: Node, product: Product, *, is_shared: bool) -> bool:
    """In place of the earlier one. A wider one is, only if several readers share its work."""
    if node is not node.base or node.kind != "float":
        return False
    is_copy = isinstance(node, nodes.Pointwise) and node.op == "copy" and node.sources[0] is earlier
    if is_copy and node.dtype.itemsize > earlier.dtype.itemsize:
        return False
    return is_shared or node.dtype.itemsize <= product.dtype.itemsize


def _keeps_elements(node: Node, product: Product) -> bool:
    return isinstance(node, nodes.Pointwise | nodes.View) and node.numel == product.numel
