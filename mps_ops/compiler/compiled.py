"""Makes a lowered graph callable, with its schedule, its in-place updates and its backward."""

import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mps_ops.compiler.ir import aten, autodiff, layouts, memory, nodes
from mps_ops.compiler.ir.nodes import Input, Node
from mps_ops.compiler.scheduling.schedule import Run, Schedule, strided_view
from mps_ops.runtime import private_torch, tracing
from mps_ops.runtime.bounded import Bounded

_BACKWARD_VARIANTS = 16  # by the layouts of the incoming gradients

Numbers = tuple[Sequence[float], Sequence[int]]  # a call's floats, and its run-time ints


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
        self._trainings: dict[tuple[bool, ...], _Training] = {}

    @functools.cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.inputs, [*self.results, *_writes(self.updates, self.results)])

    def prepare(self, needs: Sequence[bool]) -> object:
        """Schedules it now, for the inputs that need gradients, so that Unfusable comes early."""
        return self._training(tuple(needs)) if any(needs) else self.schedule

    def _training(self, needs: tuple[bool, ...]) -> "_Training":
        if needs not in self._trainings:
            self._trainings[needs] = _Training(self, needs)
        return self._trainings[needs]

    def __call__(
        self, tensors: Sequence[Tensor], floats: Sequence[float] = (), ints: Sequence[int] = ()
    ) -> list[Tensor]:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return self._with_autograd(tensors, (floats, ints))
        return self._run(tensors, floats, ints)

    def on_aten(
        self,
        tensors: Sequence[Tensor],
        floats: Sequence[float] = (),
        ints: Sequence[int] = (),
        why: str = "its backward is under vmap",
    ) -> list[Tensor]:
        tracing.report_fallback("fuse", why)
        known: dict[Node, Tensor] = dict(zip(self.inputs, tensors, strict=True))
        return aten.values_of(self._nodes, known, floats, tensors[0].device, ints)

    def without_autograd(self) -> Run:
        """Returns the quickest way to call it when no gradient is wanted."""
        as_they_come = [(len(self.inputs) + index, None) for index in range(len(self.results))]
        return self.schedule if self._outputs == as_they_come and not self.updated else self._run

    def _run(
        self, tensors: Sequence[Tensor], floats: Sequence[float] = (), ints: Sequence[int] = ()
    ) -> list[Tensor]:
        values = [*tensors, *self.schedule(tensors, floats, ints)]
        if self.updated:
            _mark_changed([tensors[index] for index in self.updated])
        return [
            values[slot] if view is None else strided_view(view, values[slot])
            for slot, view in self._outputs
        ]

    def _with_autograd(self, tensors: Sequence[Tensor], numbers: Numbers) -> list[Tensor]:
        training = self._training(tuple(tensor.requires_grad for tensor in tensors))
        values = [*tensors, *training(tensors, numbers)]
        return [
            values[slot] if view is None else aten.view_of(view, values[slot])
            for slot, view in self._outputs
        ]


def _writes(updates: Mapping[Input, Node], results: Sequence[Node]) -> list[Node]:
    """Returns the last version of each updated input, with a store if it lies elsewhere so far."""
    graph = nodes.ancestry([*results, *updates.values()]) if updates else ()
    latest = {node.storage: node for node in graph if isinstance(node, nodes.Updated)}
    return [
        value if value.storage is target else memory.slice_store(latest.get(target, target), value)
        for target, value in updates.items()
    ]


def _mark_changed(tensors: Sequence[Tensor]) -> None:
    tracked = [tensor for tensor in tensors if not tensor.is_inference()]
    torch.autograd.graph.increment_version(tracked)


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
        backward = nodes.ancestry(
            filter(None, autodiff.gradients(seeds, self.wanted)), available.__contains__
        )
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
        self._backwards: Bounded[object, tuple[Compiled, list[int]]] = Bounded(_BACKWARD_VARIANTS)

    def _safe_to_save(self, node: Node) -> Node:
        compiled = self._compiled
        is_exposed = node in compiled.inputs or node in compiled.results
        is_safe = compiled.pinned is None or not is_exposed or node in compiled.pinned
        return node if is_safe else nodes.copy(node)

    def _worth_keeping(self, roots: list[Node]) -> list[Node]:
        """Leaves out a plain result, which its receiver may well change in place."""
        if not self._compiled.save_matmuls:
            return []
        graph = nodes.ancestry(roots)
        calls: list[Node] = [x for x in graph if isinstance(x, nodes.KernelCall | nodes.Output)]
        stored = self._compiled.schedule.stored if calls else []
        return calls + [node for node in stored if node not in roots]

    def __call__(self, tensors: Sequence[Tensor], numbers: Numbers) -> list[Tensor]:
        inputs = list(tensors)
        for target in self._copied.keys() & self.saved:
            inputs[self._slots[target]] = _twin(tensors[self._slots[target]])
        if self.results:
            values = [*tensors, *_Function.apply(self, numbers, *inputs)]
        else:
            values = [*tensors, *self.schedule(tensors, *numbers)]
        for target, value in self._copied.items():
            values[self._slots[target]].copy_(values[self._slots[value]])
        _mark_changed([tensors[self._slots[target]] for target in self._written])
        return values[len(tensors) :]

    def to_save(self, values: Sequence[Tensor]) -> list[Tensor]:
        return [values[self._slots[node]] for node in self.saved]

    def backward(
        self, saved: Sequence[Tensor], grads: Sequence[Tensor | None], numbers: Numbers
    ) -> list[Tensor | None]:
        key = tuple(None if grad is None else grad.stride() for grad in grads)
        if (entry := self._backwards.get(key)) is None:
            entry = self._backwards.put(key, self._differentiate(grads))
        compiled, slots = entry
        # A hook may hand a saved tensor back in another layout.
        tensors = list(map(_laid_out, saved, self._originals))
        present = [grad for grad in grads if grad is not None]
        is_mapped = private_torch.transform_is_active() or any(
            map(private_torch.is_batched, present)
        )
        found = (compiled.on_aten if is_mapped else compiled)([*tensors, *present], *numbers)
        by_slot = dict(zip(slots, found, strict=True))
        return [by_slot.get(slot) for slot in range(len(self._compiled.inputs))]

    def _differentiate(self, grads: Sequence[Tensor | None]) -> tuple[Compiled, list[int]]:
        pairs = zip(self.results, grads, strict=True)
        seeds = {node: Input.like(grad) for node, grad in pairs if grad is not None}
        found = zip(self.wanted, autodiff.gradients(seeds, self.wanted), strict=True)
        present = {node: grad for node, grad in found if grad is not None}
        saved = {node: Input.like(node) for node in self._originals}
        outputs = as_gradients_of(list(present), list(present.values()))
        copies = nodes.rebuilt(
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
    strides = tensor.stride()
    if strides == node.strides or layouts.same_layout(node.shape, node.strides, strides):
        return tensor
    distinct = tuple(slice(None if step else 1) for step in node.strides)
    twin = aten.blank_for(node, tensor.device)
    twin[distinct].copy_(tensor[distinct])
    return twin


class _Function(torch.autograd.Function):
    """What is kept for backward is among the outputs, so that double backward passes through it."""

    @staticmethod
    def forward(ctx: Any, training: _Training, numbers: Numbers, *tensors: Tensor) -> object:
        results = training.schedule(tensors, *numbers)
        ctx.training, ctx.numbers = training, numbers
        ctx.save_for_backward(*training.to_save([*tensors, *results]))
        pairs = zip(results, training.results, strict=True)
        ctx.mark_non_differentiable(*(value for value, node in pairs if node not in training.live))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.training.backward(ctx.saved_tensors, grads, ctx.numbers)
