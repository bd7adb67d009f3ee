"""Expands nodes into the steps for one element, pushing every view down into the loads."""

import math
from collections.abc import Container
from typing import NamedTuple

from mps_ops.codegen.operations import cast_name, is_16_bit
from mps_ops.codegen.program import Instruction
from mps_ops.compiler.ir import nodes, shaping
from mps_ops.compiler.ir.nodes import Node
from mps_ops.compiler.scheduling.indices import Index, Linear, NeedsLoop, Nest, NotLinear

_MOST_STEPS = 1500

Guards = tuple[int, ...]  # steps, all of which hold where a value counts


class MustStore(Exception):
    """The node cannot be computed inside this kernel."""

    def __init__(self, node: Node) -> None:
        self.node = node


class MemoryAccess(NamedTuple):
    """This is an access from before the loop has its final axes."""

    buffer: Node | None
    offset: Linear
    limit: int = 0
    is_store: bool = False


class Expansion:
    def __init__(self, nest: Nest, stored: Container[Node], rounded: Container[Node]) -> None:
        """What is `stored` is loaded. All else is computed, and the `rounded` to their dtypes."""
        self.nest, self._stored, self._rounded = nest, stored, rounded
        self.steps: dict[Instruction, int] = {}
        self.memory_accesses: dict[MemoryAccess, int] = {}
        self.scalars: dict[nodes.Scalar, int] = {}
        self.columns: list[int] | None = None  # the counters that reductions run along
        self.may_reduce = True
        self.required_columns: list[int] | None = None
        self.accumulator: tuple[Node, Linear] | None = None  # a call, and its element's offset
        self.loaded: set[Node] = set()
        self.values: dict[tuple[Node, Index, Guards], int] = {}
        self.call_results: set[int] = set()  # see codegen/contraction.py, for this and the next
        self.exact: set[int] = set()
        self._guards: dict[int, Linear] = {}

    def step(
        self, op: str, kind: str, arguments: tuple[int, ...] = (), detail: int | str = 0
    ) -> int:
        return self.steps.setdefault(Instruction(op, kind, arguments, detail), len(self.steps))

    def memory_access(self, memory_access: MemoryAccess) -> int:
        return self.memory_accesses.setdefault(memory_access, len(self.memory_accesses))

    def offset_in(self, node: Node, index: Index) -> Linear:
        return self.nest.combine(index, node.strides, node.offset)

    def value(self, node: Node, index: Index, guards: Guards = ()) -> int:
        """Returns the step that the node's readers see."""
        step = self.value_to_store(node, index, guards)
        if isinstance(node, nodes.KernelCall):
            is_rounded = node.is_exact and node not in self._stored
        else:
            is_rounded = node in self._rounded and not node.is_exact
        if is_rounded and is_16_bit(node.dtype):
            return self.step(cast_name(node.dtype), "float", (step,))
        return step

    def value_to_store(self, node: Node, index: Index, guards: Guards = ()) -> int:
        key = node, self.nest.broadcast(index, node.shape), guards
        if key not in self.values:
            self.values[key] = self._compute(*key)
            if node.is_exact:
                self.exact.add(self.values[key])
        return self.values[key]

    def _compute(self, node: Node, index: Index, guards: Guards) -> int:
        if node.base in self._stored:
            return self.step("load", node.kind, guards, self._read(node, index))
        if isinstance(node, nodes.Pointwise | nodes.SliceStore):
            return self._pointwise(node, index, guards)
        if isinstance(node, nodes.Gather):
            return self._gather(node, index, guards)
        if isinstance(node, nodes.View):
            return self._view(node, index, guards)
        if isinstance(node, nodes.Cat):
            return self._cat(node, index, guards)
        if isinstance(node, nodes.Reduce):
            return self._reduce(node, index, guards)
        if isinstance(node, nodes.Literal):
            return self.step("literal", node.kind, detail=repr(float(node.value)))
        if isinstance(node, nodes.Scalar):
            return self.step(
                "scalar", "float", detail=self.scalars.setdefault(node, len(self.scalars))
            )
        if isinstance(node, nodes.Position):
            return self.step(
                "position", "float", detail=self.memory_access(MemoryAccess(None, index[0]))
            )
        if guards or self.accumulator != (node, self.offset_in(node, index)):
            raise MustStore(node)
        return self.step("accumulator", "float")

    def _read(self, node: Node, index: Index) -> int:
        self.loaded.add(node.base)
        return self.memory_access(MemoryAccess(node.storage, self.offset_in(node, index)))

    def shift(self, place: int, stride: int, last: int, op: str = "shift") -> int:
        """Returns the step for how far `place` lies along an axis that ends at `last`."""
        axis = MemoryAccess(None, self.nest.zero.shifted(stride), last)
        return self.step(op, "long", (place,), self.memory_access(axis))

    def only_where_zero(self, number: Linear, place: int) -> int:
        """Returns the step that is `place` where the number is 0, and -1 elsewhere."""
        nowhere = self.step("literal", "long", detail="-1.0")
        return self.step("where", "long", (self._guard(number, 1), place, nowhere))

    def _gather(self, node: nodes.Gather, index: Index, guards: Guards) -> int:
        table, indices = node.sources
        if guards or table.base not in self._stored:
            raise MustStore(node)
        place, axis = self.value(indices, index), node.axis
        shift = self.shift(place, table.strides[axis], table.shape[axis] - 1)
        first = self.nest.broadcast(index, shaping.with_size(table.shape, axis, 1))
        return self.step("gather", node.kind, (shift,), self._read(table, first))

    def _pointwise(self, node: Node, index: Index, guards: Guards) -> int:
        is_copy = not isinstance(node, nodes.Pointwise) or node.op in ("copy", "keep", "first")
        try:
            arguments = tuple(
                self.value(source, index, guards)
                for source in node.sources[: 1 if is_copy else None]
            )
        except MustStore as failure:
            # Store a row's finished statistic, and not the bare sum.
            is_statistic = node.numel == failure.node.numel < math.prod(self.nest.sizes)
            raise MustStore(node if is_statistic else failure.node) from None
        if len(self.steps) > _MOST_STEPS:
            raise MustStore(node)
        if is_copy:
            self.call_results.add(arguments[0])
            return arguments[0]
        assert isinstance(node, nodes.Pointwise)
        return self.step(node.op, node.kind, arguments)

    def _view(self, node: nodes.View, index: Index, guards: Guards) -> int:
        (source,) = node.sources
        if isinstance(node, nodes.StridedView):
            inner = tuple(
                self.nest.combine([self.nest.zero if axis is None else index[axis]], [step], start)
                for axis, start, step in node.axis_maps
            )
            return self.value(source, inner, guards)
        try:
            inner = self.nest.reshaped(index, node.shape, source.shape)
        except NotLinear:
            raise MustStore(node.base) from None
        return self.value(source, inner, guards)

    def _cat(self, node: nodes.Cat, index: Index, guards: Guards) -> int:
        place, choices = index[node.axis], []
        for part in node.sources:
            size, highest = part.shape[node.axis], self.nest.highest(place)
            if size and place.start < size and highest >= 0:
                inner = (*index[: node.axis], place, *index[node.axis + 1 :])
                if place.start >= 0 and highest < size:
                    return self.value(part, inner, guards)
                guard = self._guard(place, size)
                choices.append((guard, self.value(part, inner, (*guards, guard))))
            place = place.shifted(-size)
        result = self.step("literal", node.kind, detail="0.0")
        for guard, value in reversed(choices):
            result = self.step("where", node.kind, (guard, value, result))
        return result

    def _guard(self, place: Linear, size: int) -> int:
        guard = self.step(
            "guard", "bool", detail=self.memory_access(MemoryAccess(None, place, size))
        )
        self._guards[guard] = place
        return guard

    def _reduce(self, node: nodes.Reduce, index: Index, guards: Guards) -> int:
        used = set().union(*(term.counters for term in index))
        if self.columns is None and self.may_reduce:
            self.columns = self._choose_columns(node, used)
        columns = self.columns
        if columns is None or used & {*columns} or self._size_of(columns) != node.extent:
            raise MustStore(node)
        # A guard on the rows would have to reach the loads. One on the columns does not matter.
        if any(self._guards[guard].counters - {*columns} for guard in guards):
            raise MustStore(node)
        terms, *centre = node.sources
        try:
            axes = [axis for axis in terms.order if axis in node.axes]
            digits = self.nest.digits(self.nest.counting(columns), terms.shape, axes)
        except NotLinear:
            raise MustStore(node) from None
        inner = tuple(digits.get(axis, term) for axis, term in enumerate(index))
        arguments = self.value(terms, inner), *(self.value(mean, index) for mean in centre)
        return self.step(node.op, "float", arguments)

    def _choose_columns(self, node: nodes.Reduce, used: set[int]) -> list[int]:
        sizes, extra = self.nest
        if extra:
            return list(range(extra))
        unused = [counter for counter in range(len(sizes)) if counter not in used]
        if self._size_of(unused) == node.extent and self.required_columns in (None, unused):
            return unused
        if unused or self.required_columns:
            raise MustStore(node)
        terms = node.sources[0]
        added = [terms.shape[i] for i in terms.order if i in node.axes and terms.shape[i] > 1]
        if not added:
            return []
        raise NeedsLoop(Nest((*added, *sizes), len(added)))

    def _size_of(self, counters: list[int]) -> int:
        return math.prod(self.nest.sizes[counter] for counter in counters)
