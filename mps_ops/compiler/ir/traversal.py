"""Walks a graph of nodes, and copies it with changes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from mps_ops.compiler.ir.nodes import KernelCall, Node, Output


def ancestry(
    roots: Iterable[Node], stops: Callable[[Node], bool] = lambda node: False
) -> list[Node]:
    """Returns the roots and all that they need, sources first. It goes no further at `stops`."""
    found: set[Node] = set()
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += () if stops(node) else node.sources
    return sorted(found, key=lambda node: node.serial)


def rebuilt(
    roots: Sequence[Node],
    substitutes: dict[Node, Node],
    change: Callable[[Node], Node] = lambda node: node,
) -> dict[Node, Node]:
    """Maps each node to a copy. A substitute must have the strides of what it stands for."""
    new = dict(substitutes)
    for node in ancestry(roots, substitutes.__contains__):
        if node not in new:
            new[node] = change(_on(node, new)) if node.sources else node
    return new


Rewrite = Callable[[Node], Node]  # it gets the node's copy, whose sources are already rewritten


def rewritten(
    roots: Sequence[Node], changes: Mapping[Node, Rewrite], new: dict[Node, Node] | None = None
) -> dict[Node, Node]:
    """Maps each node to a copy, or to what its change makes of that. With no change, maps none.

    It fills `new` as it goes, for changes that need the copies of earlier nodes.
    """
    new = {} if new is None else new
    for node in ancestry(roots) if changes else ():
        own = _on(node, new) if node.sources else node
        new[node] = changes[node](own) if node in changes else own
    return new


def _on(node: Node, new: Mapping[Node, Node]) -> Node:
    """Returns a copy of the node, on the new versions of its sources."""
    sources = tuple(new[source] for source in node.sources)
    if isinstance(node, Output) and isinstance(sources[0], KernelCall):
        return sources[0].outputs[node.index - 1]
    return replace(node, sources=sources)


def users_in(graph: Iterable[Node]) -> dict[Node, list[Node]]:
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in graph:
        for source in node.sources:
            users[source].append(node)
    return users


def leads_only_to(
    source: Node, end: Node, users: Mapping[Node, Sequence[Node]], roots: Sequence[Node]
) -> bool:
    """Returns whether all that reads the source leads only to `end`."""
    seen, waiting = {end}, [source]
    while waiting:
        if (node := waiting.pop()) not in seen:
            if node in roots or node.serial > end.serial:
                return False
            seen.add(node)
            waiting += users[node]
    return True
