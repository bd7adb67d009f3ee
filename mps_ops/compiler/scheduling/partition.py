"""Finds the nodes that must be stored, and packs them into as few kernels as it can."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from mps_ops.compiler.ir import nodes, traversal
from mps_ops.compiler.ir.nodes import KernelCall, Node
from mps_ops.compiler.scheduling.candidates import (
    CannotFuse,
    FusionCandidate,
    candidate_for,
    may_ride_along,
)
from mps_ops.compiler.scheduling.cuts import first_cuts
from mps_ops.compiler.scheduling.expansion import MustStore
from mps_ops.compiler.scheduling.groups import Group, group_of
from mps_ops.families.loops.planner import most_axes

_SIBLINGS_TO_TRY = 3
_MOST_EARLY_BYTES = 2**24


@dataclass(eq=False)
class _Bundle:
    candidate: FusionCandidate
    after: set["_Bundle"] = field(default_factory=set)
    effects: list[Node] = field(default_factory=list)  # its Output and Updated nodes

    def waits_for(self, other: "_Bundle") -> bool:
        seen: set[_Bundle] = set()
        waiting = [self]
        while waiting:
            bundle = waiting.pop()
            waiting += bundle.after - seen
            seen |= bundle.after
        return other in seen


def partition(outputs: Sequence[Node]) -> list[Group]:
    """Returns the groups in the order in which to run them. No output is a view or an input."""
    graph = traversal.ancestry(outputs)
    stored = first_cuts(graph, outputs)
    empty = [node for node in graph if _is_empty(node) and node in stored]
    filled = [node for node in graph if not _is_empty(node)]
    for node in reversed(filled):
        while node in stored and (cut := _needed_cut(node, stored)) is not None:
            stored.add(cut)
    while True:
        try:
            bundles = _Packer(stored, outputs).pack(node for node in filled if node in stored)
        except MustStore as failure:
            stored.add(_new_cut(failure.node, stored))
        else:
            blanks = [Group([node]) for node in empty if node is node.storage]
            return blanks + _groups(bundles, outputs)


def _is_empty(node: Node) -> bool:
    """Returns whether no kernel has any work to do for the node."""
    if isinstance(node, nodes.Output | nodes.Updated):
        return _is_empty(node.sources[0])
    return node.is_empty if isinstance(node, KernelCall) else node.numel == 0


def _needed_cut(root: Node, stored: set[Node]) -> Node | None:
    if isinstance(root, nodes.Output | nodes.Updated):
        return None
    try:
        candidate_for([root], stored)
    except MustStore as failure:
        return _new_cut(failure.node, stored)
    return None


def _new_cut(node: Node, stored: set[Node]) -> Node:
    """Returns the node, or one of its sources if the node is stored already."""
    for cut in node, *(source.base for source in node.sources):
        if cut not in stored and cut.sources:
            return cut
    raise nodes.Unfusable("its indexing is past what one kernel can do")


class _Packer:
    """Each root joins a kernel that it reads from, or one that reads what it does, if it can."""

    def __init__(self, stored: set[Node], outputs: Sequence[Node]) -> None:
        self._stored, self._outputs = stored, set(outputs)
        self._bundles: list[_Bundle] = []
        self._homes: dict[Node, _Bundle] = {}
        self._overwriters: dict[Node, Node] = {}

    def pack(self, roots: Iterable[Node]) -> list[_Bundle]:
        """Takes the roots in the program's order, so that each write follows the earlier reads."""
        for root in roots:
            if isinstance(root, nodes.Output | nodes.Updated):
                self._homes[root] = self._homes[root.sources[0]]
                self._homes[root].effects.append(root)
            else:
                self._homes[root] = self._place(root)
                self._overwriters |= dict.fromkeys(root.overwritten, root)
        return self._bundles

    def _place(self, root: Node) -> _Bundle:
        alone = candidate_for([root], self._stored)
        loaded, overwritten = alone.loaded, alone.overwritten
        after = {self._homes[node] for node in loaded | overwritten if node in self._homes}
        hosts = [] if isinstance(root, KernelCall) else self._hosts(alone, after)
        after |= {bundle for bundle in self._bundles if overwritten & bundle.candidate.loaded}
        # A root that needs a value from before a write must be in the very kernel that writes.
        stale = loaded & self._overwriters.keys()
        writers = {self._homes[self._overwriters[node]] for node in stale}
        for host in hosts:
            # A kernel cannot work out again what it only leaves in memory.
            needs_its_memory = any(node in loaded for node in host.effects) or any(
                self._homes.get(node) is host for node in overwritten
            )
            is_free = not any(bundle.waits_for(host) for bundle in after - {host})
            may_join = is_free and writers <= {host} and not needs_its_memory
            if may_join and (joined := self._joined(host, root)):
                host.candidate = joined
                host.after |= after - {host}
                return host
        if stale:
            raise MustStore(self._last_reader(min(stale, key=lambda node: node.serial), root))
        self._bundles.append(_Bundle(alone, after))
        return self._bundles[-1]

    def _last_reader(self, stale: Node, root: Node) -> Node:
        """Returns the last node, before the write, through which the root reads the old value."""
        readers, write = [stale], self._overwriters[stale]
        for node in traversal.ancestry(root.sources, self._stored.__contains__):
            if node not in self._stored and any(source in readers for source in node.sources):
                readers.append(node)
        cuts = [node for node in readers[1:] if node is node.base and node.serial < write.serial]
        if not cuts:
            raise nodes.Unfusable("it reads a tensor's values from before a write")
        return cuts[-1]

    def _hosts(self, alone: FusionCandidate, producers: set[_Bundle]) -> list[_Bundle]:
        loaded, size = alone.loaded, _work(alone)

        def is_sibling(bundle: _Bundle) -> bool:
            other, own = bundle.candidate.leader, alone.leader
            if isinstance(other, KernelCall):
                return False
            if _work(bundle.candidate) != size:
                return may_ride_along(own, other) and not producers.isdisjoint(bundle.after)
            if any(node.numel >= size for node in bundle.candidate.loaded & loaded):
                return True
            # They share nothing but a launch, which is not worth holding much memory early for.
            early = sum(
                node.numel * node.dtype.itemsize
                for node in (own, *bundle.candidate.results)
                if node not in self._outputs and not node.overwritten
            )
            if early > _MOST_EARLY_BYTES:
                return False
            is_alike = other.shape == own.shape and other.strides == own.strides
            is_alike |= own.numel == other.numel and _finishes_slices(alone)
            return is_alike and bundle.after == producers

        latest_first = self._bundles[::-1]
        siblings = [b for b in latest_first if b not in producers and is_sibling(b)]
        feeding = sorted((b for b in latest_first if b in producers), key=_may_be_atens)
        return feeding + siblings[:_SIBLINGS_TO_TRY]

    def _joined(self, host: _Bundle, root: Node) -> FusionCandidate | None:
        try:
            joined = candidate_for([*host.candidate.results, root], self._stored)
            body = group_of(joined, joined.results).body
        except (MustStore, CannotFuse):
            return None
        return None if body and body.loop and len(body.loop.sizes) > most_axes() else joined


def _finishes_slices(made: FusionCandidate) -> bool:
    return any(isinstance(node, nodes.Partial) for node in made.loaded)


def _may_be_atens(bundle: _Bundle) -> bool:
    leader = bundle.candidate.leader
    return not (isinstance(leader, KernelCall) and leader.primitive.is_always_ours)


def _work(made: FusionCandidate) -> int:
    return math.prod(made.expansion.nest.sizes)


def _groups(bundles: list[_Bundle], outputs: Sequence[Node]) -> list[Group]:
    """Orders the bundles as groups, without the stores that nothing loads."""
    ordered: dict[_Bundle, None] = {}
    waiting = bundles[::-1]
    while waiting:
        if earlier := [b for b in bundles if b in waiting[-1].after and b not in ordered]:
            waiting += earlier[::-1]
        else:
            ordered[waiting.pop()] = None
    needed, groups = set(outputs), []
    for bundle in reversed(ordered):
        candidate = bundle.candidate
        needed.update(root for root in candidate.results if isinstance(root, nodes.SliceStore))
        if not needed.isdisjoint([*candidate.results, *bundle.effects]):
            groups.append(group_of(candidate, needed, _further_results(bundle)))
            needed |= candidate.loaded | candidate.overwritten
    return groups[::-1]


def _further_results(bundle: _Bundle) -> list[Node]:
    """Returns all of a kernel call's Outputs, as its kernels fill the unused ones too."""
    call = bundle.candidate.leader
    used = {node.index: node for node in bundle.effects if isinstance(node, nodes.Output)}
    every = call.outputs if isinstance(call, KernelCall) else []
    return [used.get(index, unused) for index, unused in enumerate(every, 1)]
