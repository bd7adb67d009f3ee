"""Finds the nodes that must be stored, and packs them into as few kernels as it can."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from mps_ops.compiler.ir import nodes
from mps_ops.compiler.ir.nodes import Node, Product, Write
from mps_ops.compiler.scheduling.candidates import CannotFuse, FusionCandidate, candidate_for
from mps_ops.compiler.scheduling.cuts import first_cuts
from mps_ops.compiler.scheduling.expansion import MustStore
from mps_ops.compiler.scheduling.groups import Group, group_of
from mps_ops.families.loops.planner import most_axes

_SIBLINGS_TO_TRY = 3
_MOST_EARLY_BYTES = 2**24


@dataclass(eq=False)
class _Bundle:
    candidate_for: FusionCandidate
    after: set["_Bundle"] = field(default_factory=set)

    def waits_for(self, other: "_Bundle") -> bool:
        seen: set[_Bundle] = set()
        waiting = [self]
        while waiting:
            bundle = waiting.pop()
            waiting += bundle.after - seen
            seen |= bundle.after
        return other in seen


def partition(outputs: Sequence[Node]) -> list[Group]:
    """In the order in which to run them. No output is a view or an input."""
    graph = nodes.ancestry(outputs)
    stored = first_cuts(graph, outputs)
    empty = [node for node in graph if node.numel == 0 and node in stored]
    filled = [node for node in graph if node.numel]
    for node in reversed(filled):
        while node in stored and (cut := _needed_cut(node, stored)) is not None:
            stored.add(cut)
    while True:
        try:
            bundles = _Packer(stored, outputs).pack(node for node in filled if node in stored)
        except MustStore as failure:
            stored.add(_new_cut(failure.node, stored))
        else:
            return [Group([node]) for node in empty] + _groups(bundles, outputs)


def _needed_cut(root: Node, stored: set[Node]) -> Node | None:
    try:
        candidate_for([root], stored)
    except MustStore as failure:
        return _new_cut(failure.node, stored)
    return None


def _new_cut(node: Node, stored: set[Node]) -> Node:
    """If the root itself is what cannot be done in one go, the cut is just before it."""
    for each in node, *(source.base for source in node.sources):
        if each not in stored and each.sources:
            return each
    raise nodes.Unfusable("its indexing is past what one kernel can do")


class _Packer:
    """Each root joins a kernel that it reads from, or one that reads what it does, if it can."""

    def __init__(self, stored: set[Node], outputs: Sequence[Node]) -> None:
        self._stored, self._outputs = stored, set(outputs)
        self._bundles: list[_Bundle] = []
        self._homes: dict[Node, _Bundle] = {}
        self._overwriters: dict[Node, _Bundle] = {}

    def pack(self, roots: Iterable[Node]) -> list[_Bundle]:
        for root in sorted(roots, key=lambda root: isinstance(root, Write)):
            self._homes[root] = self._place(root)
            if isinstance(root, Write):
                self._overwriters[root.target] = self._homes[root]
        return self._bundles

    def _place(self, root: Node) -> _Bundle:
        alone = candidate_for([root], self._stored)
        loaded = alone.loaded
        after = {self._homes[node] for node in loaded if node in self._homes}
        hosts = [] if isinstance(root, Product) else self._hosts(alone, after)
        if isinstance(root, Write):
            after |= {each for each in self._bundles if root.target in each.candidate_for.loaded}
        # A Write that needs the old value of an overwritten input must be in that very kernel.
        overwriters = {self._overwriters[node] for node in loaded if node in self._overwriters}
        for host in hosts:
            is_free = not any(each.waits_for(host) for each in after - {host})
            if is_free and overwriters <= {host} and (joined := self._joined(host, root)):
                host.candidate_for = joined
                host.after |= after - {host}
                return host
        if overwriters:
            raise MustStore(root.sources[0])
        self._bundles.append(_Bundle(alone, after))
        return self._bundles[-1]

    def _hosts(self, alone: FusionCandidate, producers: set[_Bundle]) -> list[_Bundle]:
        loaded, size = alone.loaded, _work(alone)

        def is_sibling(bundle: _Bundle) -> bool:
            other, own = bundle.candidate_for.leader, alone.leader
            if isinstance(other, Product) or _work(bundle.candidate_for) != size:
                return False
            if any(each.numel >= size for each in bundle.candidate_for.loaded & loaded):
                return True
            # They share nothing but a launch, which is not worth holding much memory early for.
            early = sum(
                each.numel * each.dtype.itemsize
                for each in (own, *bundle.candidate_for.results)
                if each not in self._outputs
            )
            if early > _MOST_EARLY_BYTES:
                return False
            return (other.shape, other.strides) == (
                own.shape,
                own.strides,
            ) and bundle.after == producers

        latest_first = self._bundles[::-1]
        siblings = [each for each in latest_first if each not in producers and is_sibling(each)]
        return [each for each in latest_first if each in producers] + siblings[:_SIBLINGS_TO_TRY]

    def _joined(self, host: _Bundle, root: Node) -> FusionCandidate | None:
        try:
            joined = candidate_for([*host.candidate_for.results, root], self._stored)
            body = group_of(joined, joined.results).body
        except (MustStore, CannotFuse):
            return None
        return None if body and body.loop and len(body.loop.sizes) > most_axes() else joined


def _work(made: FusionCandidate) -> int:
    return math.prod(made.expansion.nest.sizes)


def _groups(bundles: list[_Bundle], outputs: Sequence[Node]) -> list[Group]:
    """Without the stores that nothing loads."""
    ordered: dict[_Bundle, None] = {}
    waiting = bundles[::-1]
    while waiting:
        if earlier := [
            each for each in bundles if each in waiting[-1].after and each not in ordered
        ]:
            waiting += earlier[::-1]
        else:
            ordered[waiting.pop()] = None
    needed, groups = set(outputs), []
    for bundle in reversed(ordered):
        if not needed.isdisjoint(bundle.candidate_for.results):
            groups.append(group_of(bundle.candidate_for, needed))
            needed |= bundle.candidate_for.loaded
    return groups[::-1]
