"""Tries to compute some nodes in one kernel."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import torch

from mps_ops.codegen.program import ACCESSING
from mps_ops.compiler.ir import nodes
from mps_ops.compiler.ir.nodes import KernelCall, Node, Partial, SliceStore
from mps_ops.compiler.scheduling.expansion import Expansion, MemoryAccess, MustStore
from mps_ops.compiler.scheduling.indices import Index, Linear, NeedsLoop, Nest, NotLinear

# Metal has 31 slots. Two hold parameters, and one a kernel call's result.
_MOST_BUFFERS = 28
_SLOTS_FOR_OPERANDS = 3  # at least: a matmul has two factors and a bias
_MOST_ACCESSES = 64  # with the scalars, they must fit in 4096 bytes
_MOST_SCALARS = 256
_MOST_TO_REPEAT = 2**16  # elements, which take about as long as a launch


class CannotFuse(Exception):
    """These roots cannot share a kernel."""


@dataclass
class FusionCandidate:
    leader: Node  # the root whose elements the loop goes through
    expansion: Expansion
    index: Index  # the leader's; or for a Partial, that of its terms
    results: dict[Node, tuple[int, Linear]]  # for each root, its step and where it is stored
    shifts: dict[Node, int] = field(default_factory=dict)  # of the stores that move at run time

    @property
    def loaded(self) -> set[Node]:
        """Returns every node that it reads from memory."""
        operands = self.leader.sources if isinstance(self.leader, KernelCall) else ()
        return self.expansion.loaded | {operand.base for operand in operands}

    @property
    def overwritten(self) -> set[Node]:
        return {node for root in self.results for node in root.overwritten}


class _Others:
    def __init__(self, stored: Container[Node], roots: Sequence[Node]) -> None:
        self._stored, self._roots = stored, set(roots)

    def __contains__(self, node: object) -> bool:
        return isinstance(node, nodes.Input) or (node in self._stored and node not in self._roots)


def candidate_for(roots: Sequence[Node], stored: Container[Node]) -> FusionCandidate:
    """Expands the roots in one loop, or raises MustStore or CannotFuse."""
    calls = [root for root in roots if isinstance(root, KernelCall)]
    partials = [root for root in roots if isinstance(root, Partial)]
    if len(calls) + bool(partials) > 1:
        raise CannotFuse
    if calls and not (calls[0].primitive.takes_epilogue and calls[0].numel):
        if len(roots) > 1:
            raise CannotFuse
        return FusionCandidate(
            calls[0], Expansion(Nest(()), (), ()), (), {calls[0]: (0, Linear(0, ()))}
        )
    leader = next(iter([*calls, *partials]), max(roots, key=lambda root: root.numel))
    walked = leader.sources[0] if partials else leader
    order = partials[0].walk_order if partials else leader.order
    nest = Nest(tuple(walked.shape[axis] for axis in order if walked.shape[axis] != 1))
    # A later kernel may load a root and subtract its mean, which must then be of what was stored.
    stores_a_statistic = partials or any(root.numel != leader.numel for root in roots)
    rounded = set(roots if stores_a_statistic else ())
    while True:
        try:
            expansion = Expansion(nest, _Others(stored, roots), rounded)
            counted = nest.counting(range(nest.extra, len(nest.sizes)))
            index = nest.index_from(nest.digits(counted, walked.shape, order), walked.rank)
            made = FusionCandidate(leader, expansion, index, {})
            _expand(made, roots)
            _reduce_terms(made)
        except NeedsLoop as other:
            nest = other.loop
        else:
            _require_room(made)
            _require_safe_writes(made)
            return made


def _expand(made: FusionCandidate, roots: Sequence[Node]) -> None:
    leader, expansion = made.leader, made.expansion
    expansion.may_reduce = not isinstance(leader, KernelCall | Partial)
    if isinstance(leader, Partial) and leader.may_join_rows:
        kept = (term.counters for axis, term in enumerate(made.index) if axis not in leader.axes)
        expansion.may_reduce, expansion.required_columns = True, sorted(set().union(*kept))
    if isinstance(leader, KernelCall):
        expansion.accumulator = leader, expansion.offset_in(leader, made.index)
    # The full-size roots first: they settle which counters are the columns.
    for root in sorted(roots, key=lambda root: root.numel != leader.numel):
        if isinstance(root, Partial):
            _expand_terms(made, root)
            continue
        if isinstance(leader, Partial) and root.numel != leader.sources[0].numel:
            raise CannotFuse
        try:
            index, copy = _index_among_copies(made, root) or (_index_of(made, root), None)
        except NotLinear:
            raise CannotFuse from None
        made.results[root] = expansion.value_to_store(root, index), expansion.offset_in(root, index)
        rest = set(range(len(expansion.nest.sizes))) - made.results[root][1].counters
        rest -= copy.counters if copy else set()
        if rest and rest != set(expansion.columns or ()):
            raise CannotFuse  # several threads would store one element
        if isinstance(root, SliceStore) and root.sources[2:]:
            if rest:  # only a store of every element can move
                raise MustStore(root.sources[0])
            place, stride = expansion.value(root.sources[2], index), root.strides[root.axis]
            place = expansion.only_where_zero(copy, place) if copy else place
            made.shifts[root] = expansion.shift(place, stride, root.last_start, "move")
            first = (*index[: root.axis], expansion.nest.zero, *index[root.axis + 1 :])
            made.results[root] = made.results[root][0], expansion.offset_in(root, first)


def _expand_terms(made: FusionCandidate, root: Partial) -> None:
    leader, expansion = made.leader, made.expansion
    assert isinstance(leader, Partial)
    if _form(root) != _form(leader):
        raise CannotFuse
    kept = expansion.nest.broadcast((*made.index, expansion.nest.zero), root.shape)
    made.results[root] = (
        expansion.value(root.sources[0], made.index),
        expansion.offset_in(root, kept),
    )


def _reduce_terms(made: FusionCandidate) -> None:
    """Ends each Partial, now that we know whether the kernel also reduces along its rows."""
    expansion = made.expansion
    for root, (terms, offset) in made.results.items():
        if isinstance(root, Partial):
            op = root.op if expansion.columns is None else "column_sum"
            made.results[root] = expansion.step(op, "float", (terms,)), offset


def _form(node: Partial) -> tuple[object, ...]:
    return node.sources[0].shape, node.axes, node.shape, node.may_join_rows


def may_ride_along(store: Node, leader: Node) -> bool:
    """Returns whether a small store at indices can join a larger loop, as keys join the queries'.

    Several threads then compute each element. All but one give it an index that is dropped.
    """
    if not (isinstance(store, SliceStore) and store.sources[2:]) or isinstance(leader, Partial):
        return False
    pairs = zip(leader.shape, store.shape, strict=False)
    divides = store.rank == leader.rank and all(size % own == 0 for size, own in pairs)
    return 0 < store.numel < leader.numel <= _MOST_TO_REPEAT and divides


def _index_among_copies(made: FusionCandidate, root: Node) -> tuple[Index, Linear] | None:
    """Returns the root's index, and a number that is 0 in one of the threads that share it."""
    if not may_ride_along(root, made.leader):
        return None
    nest = made.expansion.nest
    digits = [
        nest.index_from(nest.digits(term, (own, size // own), (1, 0)), 2)
        for term, size, own in zip(made.index, made.leader.shape, root.shape, strict=True)
    ]
    index, copies = zip(*digits, strict=True)
    return index, nest.combine(copies, [1] * root.rank)


def _index_of(made: FusionCandidate, root: Node) -> Index:
    """Pairs the root's elements with the leader's: by axes if those agree, or else in memory."""
    leader, nest, columns = made.leader, made.expansion.nest, made.expansion.columns
    leader = leader.sources[0] if isinstance(leader, Partial) else leader
    pairs = zip(root.shape, leader.shape, strict=False)
    if root.rank == leader.rank and all(own in (1, size) for own, size in pairs):
        return nest.broadcast(made.index, root.shape)
    counters = list(range(nest.extra, len(nest.sizes)))
    if root.numel != leader.numel:
        counters = [counter for counter in counters if counter not in (columns or ())]
        while columns is None and math.prod(nest.sizes[i] for i in counters) > root.numel:
            counters.pop(0)
    if math.prod(nest.sizes[i] for i in counters) != root.numel:
        raise CannotFuse
    return nest.index_from(nest.digits(nest.counting(counters), root.shape, root.order), root.rank)


def _require_room(made: FusionCandidate) -> None:
    """If one kernel has too few buffers or parameters, cuts off the largest part that fits."""
    expansion = made.expansion
    memory_accesses = list(expansion.memory_accesses)
    uses: list[frozenset[MemoryAccess | int | str]] = []
    for op, _, arguments, detail in expansion.steps:
        own = (
            [detail]
            if op == "scalar"
            else [memory_accesses[int(detail)]]
            if op in ACCESSING
            else []
        )
        uses.append(frozenset(own).union(*(uses[argument] for argument in arguments)))

    operands = len(made.leader.sources) if isinstance(made.leader, KernelCall) else 0

    def has_room(used: frozenset[MemoryAccess | int | str], stores: int) -> bool:
        accesses = [use for use in used if isinstance(use, MemoryAccess)]
        buffers = {access.buffer for access in accesses} - {None}
        return (
            len(buffers) + stores + max(operands, _SLOTS_FOR_OPERANDS) <= _MOST_BUFFERS
            and len(accesses) + stores <= _MOST_ACCESSES
            and len(used) - len(accesses) <= _MOST_SCALARS
        )

    if has_room(frozenset().union(*uses), len(made.results)):
        return
    if len(made.results) > 1:
        raise CannotFuse
    parts = [
        (len(uses[step]), node.serial, node)
        for (node, _, _), step in expansion.values.items()
        if node.sources
        and node is node.base
        and node is not made.leader
        and has_room(uses[step], 1)
    ]
    raise MustStore(max(parts, key=lambda part: part[:2])[2])


def _require_safe_writes(made: FusionCandidate) -> None:
    """Lets a thread read, of what the kernel overwrites, only the elements that it writes."""
    for root, (_, offset) in made.results.items():
        written = {node.storage for node in root.overwritten}
        reads = {read.offset for read in made.expansion.memory_accesses if read.buffer in written}
        if isinstance(root, KernelCall) and reads:
            raise CannotFuse
        if isinstance(root, SliceStore):
            is_unsafe = reads - {offset} or (reads and (root.last_start or root.sources[2:]))
            if is_unsafe or isinstance(made.leader, KernelCall):
                raise MustStore(root.sources[0])


def takes_the_place_of(root: Node, made: FusionCandidate) -> bool:
    """Returns whether the kernel call's own result can be this root."""
    call = made.leader
    if root.dtype not in (call.dtype, torch.float32):
        return False
    return made.results[root][1] == made.results[call][1]
