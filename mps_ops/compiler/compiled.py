"""Makes a lowered graph callable, with its schedule, its in-place updates and its backward."""

import functools
import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mps_ops.compiler.ir import aten, autodiff, composites, layouts, memory, nodes, traversal
from mps_ops.compiler.ir.nodes import Input, Node
from mps_ops.compiler.ir.split_reductions import statistics_to_keep
from mps_ops.compiler.scheduling.schedule import Schedule
from mps_ops.runtime import private_torch, stock_kernels, tracing
from mps_ops.runtime.bounded import Bounded
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.thunks import Site, Slot, Thunks, Values, getter

_BACKWARD_VARIANTS = 16  # by the layouts of the incoming gradients
_UNDER_VMAP = "its backward is under vmap"

Numbers = tuple[object, object]  # a call's floats and its run-time ints, as arguments of a thunk


class Compiled:
    def __init__(
        self,
        inputs: Sequence[Input],
        outputs: Sequence[Node],
        updates: Mapping[Input, Node] | None = None,
        *,
        save_matmuls: bool = False,
        pinned: Container[Node] | None = None,
    ) -> None:
        """Backward recomputes everything, unless `save_matmuls` keeps kernel calls and operands.

        With `pinned`, it saves a copy of any other input or result, which the program may change.
        """
        self.pinned = pinned
        self.inputs, self.updates, self.save_matmuls = inputs, updates or {}, save_matmuls
        self.results = list(dict.fromkeys(node.base for node in outputs if node.base not in inputs))
        self.updated = [inputs.index(target) for target in self.updates]
        slots = {node: slot for slot, node in enumerate([*inputs, *self.results])}
        self._outputs = [
            (slots[node.base], None if node is node.base else node) for node in outputs
        ]
        self._nodes = outputs
        self._thunks: dict[tuple[bool, ...], Thunks] = {}

    @functools.cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.inputs, [*self.results, *_writes(self.updates, self.results)])

    def add_to(
        self, thunks: Thunks, tensors: Sequence[Slot], numbers: Numbers, needs: Sequence[bool]
    ) -> list[Slot]:
        """Adds its calls, for inputs of which those in `needs` get gradients. Raises Unfusable."""
        thunks.writes |= bool(self.updated)
        if any(needs):
            values = [*tensors, *_Training(self, needs).add_to(thunks, tensors, numbers)]
            return [_add_view(thunks, view, values[slot]) for slot, view in self._outputs]
        values = [*tensors, *_add_run(thunks, self.schedule, len(self.results), tensors, numbers)]
        _add_version_bumps(thunks, [tensors[index] for index in self.updated])
        return [
            values[slot] if view is None else _add_as_strided(thunks, view, values[slot])
            for slot, view in self._outputs
        ]

    def __call__(
        self, tensors: Sequence[Tensor], floats: Sequence[float] = (), ints: Sequence[int] = ()
    ) -> list[Tensor]:
        needs = tuple(x.requires_grad for x in tensors) if torch.is_grad_enabled() else ()
        if needs not in self._thunks:
            thunks = Thunks(len(tensors) + 2)
            *given, own_floats, own_ints = thunks.arguments
            found = self.add_to(thunks, given, (own_floats, own_ints), needs)
            self._thunks[needs] = thunks.finish(found)
        return list(self._thunks[needs]((*tensors, floats, ints)))

    def on_aten(
        self,
        tensors: Sequence[Tensor],
        floats: Sequence[float] = (),
        ints: Sequence[int] = (),
        why: str = _UNDER_VMAP,
    ) -> list[Tensor]:
        tracing.report_fallback("fuse", why)
        known: dict[Node, Tensor] = dict(zip(self.inputs, tensors, strict=True))
        with stock_kernels.caused_by(Cause.UNSUPPORTED):
            return aten.values_of(self._nodes, known, floats, tensors[0].device, ints)


def _add_run(
    thunks: Thunks, schedule: Schedule, count: int, tensors: Sequence[Slot], numbers: Numbers
) -> list[Slot]:
    return thunks.call_many(count, schedule.bound(), tuple(tensors), *numbers)


def _add_version_bumps(thunks: Thunks, written: Sequence[Slot]) -> None:
    if written:
        thunks.call(private_torch.increment_versions, tuple(written))


def _add_as_strided(thunks: Thunks, view: Node, base: Slot) -> Slot:
    offset: object = view.offset
    if isinstance(view.base, Input):
        offset = thunks.call(operator.add, thunks.call(Tensor.storage_offset, base), offset)
    return thunks.call(Tensor.as_strided, base, view.shape, view.strides, offset)


def _add_view(thunks: Thunks, view: Node | None, base: Slot) -> Slot:
    """Uses the view's own operators, whose gradients cost far less than that of as_strided."""
    if isinstance(view, nodes.View):
        base = _add_view(thunks, view.sources[0], base)
        for method, args in aten.calls_for(view):
            base = thunks.call(method, base, *args)
    return base


def _writes(updates: Mapping[Input, Node], results: Sequence[Node]) -> list[Node]:
    """Returns the last version of each updated input, with a store if it lies elsewhere so far."""
    graph = traversal.ancestry([*results, *updates.values()]) if updates else ()
    latest = {node.storage: node for node in graph if isinstance(node, nodes.Updated)}
    return [
        value if value.storage is target else memory.slice_store(latest.get(target, target), value)
        for target, value in updates.items()
    ]


class _Training:
    """Runs forward and backward for one choice of the inputs that need gradients."""

    def __init__(self, compiled: Compiled, needs: Sequence[bool]) -> None:
        self._compiled, inputs, updates = compiled, compiled.inputs, compiled.updates
        self.wanted = [node for node, is_wanted in zip(inputs, needs, strict=True) if is_wanted]
        roots = list(dict.fromkeys([*compiled.results, *updates.values()]))
        self.live = autodiff.dependents(self.wanted, roots)
        kept_by_value = _by_value(self._worth_keeping(roots))
        available = {*inputs, *kept_by_value}
        seeds: dict[Node, Node] = {root: Input.like(root) for root in roots if root in self.live}
        first_order = filter(None, autodiff.gradients(seeds, self.wanted))
        # Only a second derivative reads these.
        operands = (x for call in self.live if composites.is_call(call) for x in call.sources)
        backward = traversal.ancestry([*first_order, *operands], available.__contains__)
        needed = (node for node in backward if node in available)
        self._stand_ins = {node: kept_by_value.get(node, node) for node in needed}
        self._originals = list(dict.fromkeys(self._stand_ins.values()))
        self.saved = [self._safe_to_save(node) for node in self._originals]
        self.live |= autodiff.dependents(self.wanted, self.saved)

        # Autograd must see an update that it has a part in. The kernel can make any other.
        self._copied = {
            target: value
            for target, value in updates.items()
            if value in self.live or target in self.live or target in self.saved
        }
        self._written = {key: value for key, value in updates.items() if key not in self._copied}
        kept = (node for node in self.saved if node not in inputs)
        self.results = list(dict.fromkeys([*compiled.results, *self._copied.values(), *kept]))
        self.schedule = Schedule(inputs, [*self.results, *_writes(self._written, self.results)])
        self._slots = {node: slot for slot, node in enumerate([*inputs, *self.results])}
        self.forward = self.schedule.bound()
        self.take_saved = getter([self._slots[node] for node in self.saved])
        self.take_constant = getter([i for i, x in enumerate(self.results) if x not in self.live])

        # Backward takes the floats, the ints, what was saved, and the gradient of each result.
        self._backwards: Bounded[object, Thunks] = Bounded(_BACKWARD_VARIANTS)
        self.backward = Thunks(2 + len(self.saved) + len(self.results))
        site = Site(self._backward_for, free=(0, 1))
        grads = self.backward.call_many(len(inputs), site, *self.backward.arguments)
        self.backward.finish([None, None, None, *grads])

    def _safe_to_save(self, node: Node) -> Node:
        compiled = self._compiled
        is_exposed = node in compiled.inputs or node in compiled.results
        is_pinned = node in (compiled.inputs if compiled.pinned is None else compiled.pinned)
        return nodes.copy(node) if is_exposed and not is_pinned else node

    def _worth_keeping(self, roots: list[Node]) -> list[Node]:
        """Leaves out a plain result, which its receiver may well change in place."""
        saves_all = self._compiled.save_matmuls
        graph, kept = traversal.ancestry(roots), list[Node]()
        for node in graph:
            if isinstance(node, nodes.KernelCall) and (saves_all or node.primitive.saves_results):
                kept += node, *node.outputs
        stored = self._compiled.schedule.stored if kept and saves_all else []
        stored = [*stored, *statistics_to_keep(graph, self.wanted)]
        return kept + [node for node in stored if node not in roots]

    def add_to(self, thunks: Thunks, tensors: Sequence[Slot], numbers: Numbers) -> list[Slot]:
        inputs = list(tensors)
        for target in self._copied.keys() & self.saved:
            inputs[self._slots[target]] = thunks.call(_twin, tensors[self._slots[target]])
        if self.results:
            inputs = thunks.call_many(len(inputs), map, private_torch.unwrap_if_dead, tuple(inputs))
            results = thunks.call_many(len(self.results), _apply, self, *numbers, *inputs)
        else:
            results = _add_run(thunks, self.schedule, 0, tensors, numbers)
        values = [*tensors, *results]
        for target, value in self._copied.items():
            thunks.call(Tensor.copy_, values[self._slots[target]], values[self._slots[value]])
        _add_version_bumps(thunks, [tensors[self._slots[target]] for target in self._written])
        return results

    def _backward_for(self, values: Values) -> tuple[Thunks, bool]:
        """A hook may hand a saved tensor back in another layout, and a gradient may be None."""
        tensors = [tensor for tensor in values[2:] if tensor is not None]
        is_mapped = private_torch.is_mapped(tensors)
        needs = [x.requires_grad for x in tensors] if torch.is_grad_enabled() else []
        key = is_mapped, *needs, *[None if x is None else x.stride() for x in values[2:]]
        if (thunks := self._backwards.get(key)) is None:
            thunks = self._backwards.put(key, self._new_backward(values, needs, is_mapped))
        return thunks, True

    def _new_backward(self, values: Values, needs: Sequence[bool], is_mapped: bool) -> Thunks:
        thunks = Thunks(len(values))
        floats, ints, *given = thunks.arguments
        for index, node in enumerate(self._originals):
            if not layouts.same_layout(node.shape, node.strides, values[2 + index].stride()):
                given[index] = thunks.call(_laid_out, given[index], node)
        present = [slot for slot, x in zip(given, values[2:], strict=True) if x is not None]
        compiled, places = self._differentiate(values[2 + len(self.saved) :])
        try:
            if is_mapped:
                raise nodes.Unfusable(_UNDER_VMAP)
            found = compiled.add_to(thunks, present, (floats, ints), needs)
        except nodes.Unfusable as why:
            found = thunks.call_many(len(places), compiled.on_aten, present, floats, ints, str(why))
        by_place = dict(zip(places, found, strict=True))
        return thunks.finish([by_place.get(place) for place in range(len(self._compiled.inputs))])

    def _differentiate(self, grads: Sequence[Tensor | None]) -> tuple[Compiled, list[int]]:
        pairs = zip(self.results, grads, strict=True)
        seeds = {node: Input.like(grad) for node, grad in pairs if grad is not None}
        found = zip(self.wanted, autodiff.gradients(seeds, self.wanted), strict=True)
        present = {node: grad for node, grad in found if grad is not None}
        saved = {node: Input.like(node) for node in self._originals}
        outputs = as_gradients_of(list(present), list(present.values()))
        copies = traversal.rebuilt(
            outputs, {node: saved[kept] for node, kept in self._stand_ins.items()}
        )
        compiled = Compiled([*saved.values(), *seeds.values()], [copies[node] for node in outputs])
        return compiled, [self._slots[node] for node in present]


def _by_value(kept: Sequence[Node]) -> dict[Node, Node]:
    """Lets a kept copy of a ReLU serve for the ReLU too, whose input then need not be kept."""
    found = {node: node for node in kept}
    for copy in kept:
        node = copy
        while isinstance(node, nodes.Pointwise) and node.op == "copy":
            node = node.sources[0]
        if isinstance(node, nodes.Pointwise) and node.op == "relu" and node.strides == copy.strides:
            found.setdefault(node, copy)
    return found


def as_gradients_of(inputs: Sequence[Node], grads: Sequence[Node]) -> list[Node]:
    """Gives gradients their inputs' dtypes and layouts. None overlaps another, as autograd adds."""
    made: dict[tuple[object, ...], Node] = {}
    results = []
    for node, grad in zip(inputs, grads, strict=True):
        strides = layouts.strides_in(node.order, node.shape)
        if (key := (grad, node.dtype, strides)) not in made:
            own = nodes.stored_as(grad, node.dtype, strides)
            is_view = own is not own.base
            is_shared = any(own.base is earlier.base for earlier in made.values())
            is_borrowed = is_view and (not own.base.sources or own.numel != own.base.numel)
            must_copy = is_shared or is_borrowed or (is_view and grads.count(grad) > 1)
            made[key] = nodes.copy(own, strides=strides) if must_copy else own
        results.append(made[key])
    return results


def _twin(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _laid_out(tensor: Tensor, node: Node) -> Tensor:
    distinct = tuple(slice(None if step else 1) for step in node.strides)
    twin = aten.blank_for(node, tensor.device)
    twin[distinct].copy_(tensor[distinct])
    return twin


class _Function(torch.autograd.Function):
    """It returns what it keeps for backward too, so that double backward passes through that."""

    @staticmethod
    def forward(
        ctx: Any, training: _Training, floats: Values, ints: Values, *tensors: Tensor
    ) -> object:
        results = tuple(training.forward(tensors, floats, ints))
        ctx.call = training, floats, ints
        # Each of ctx's methods would be a Python frame that only sets one of these.
        ctx.to_save = training.take_saved(tensors + results)
        ctx.non_differentiable = training.take_constant(results)
        ctx.materialize_grads = False
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Values:
        training, floats, ints = ctx.call
        found: Values = training.backward((floats, ints, *ctx.saved_tensors, *grads))
        return found


_apply = private_torch.bare_apply(_Function)
