"""A lowered graph, ready to call: its schedule, its in-place updates, and its place in autograd."""

import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mps_ops.compiler.ir import aten, autodiff, layouts, nodes
from mps_ops.compiler.ir.nodes import Input, Node, Write
from mps_ops.compiler.scheduling.schedule import Run, Schedule, strided_view
from mps_ops.runtime import private_torch, tracing
from mps_ops.runtime.bounded import Bounded

_BACKWARD_VARIANTS = 16  # by the layouts of the incoming gradients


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
        """Backward recomputes all, unless it `save_matmuls` and what feeds them.

        With `pinned`, it saves a copy of any other input or result, which the program may change.
        """
        self.pinned = pinned
        self.inputs, self.updates, self.save_matmuls = inputs, updates or {}, save_matmuls
        self.results = list(dict.fromkeys(each.base for each in outputs if each.base not in inputs))
        self.updated = [inputs.index(each) for each in self.updates]
        slots = {node: slot for slot, node in enumerate([*inputs, *self.results])}
        self._outputs = [
            (slots[each.base], None if each is each.base else each) for each in outputs
        ]
        self._nodes = outputs
        self._trainings: dict[tuple[bool, ...], _Training] = {}

    @functools.cached_property
    def schedule(self) -> Schedule:
        writes = [_write(target, value) for target, value in self.updates.items()]
        return Schedule(self.inputs, [*self.results, *writes])

    def prepare(self, needs: Sequence[bool]) -> object:
        """Schedules it now, for the inputs that need gradients, so that Unfusable comes early."""
        return self._training(tuple(needs)) if any(needs) else self.schedule

    def _training(self, needs: tuple[bool, ...]) -> "_Training":
        if needs not in self._trainings:
            self._trainings[needs] = _Training(self, needs)
        return self._trainings[needs]

    def __call__(self, tensors: Sequence[Tensor], floats: Sequence[float] = ()) -> list[Tensor]:
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            return self._with_autograd(tensors, floats)
        return self._run(tensors, floats)

    def on_aten(self, tensors: Sequence[Tensor], floats: Sequence[float]) -> list[Tensor]:
        tracing.report_fallback("fuse", "its backward is under vmap")
        known: dict[Node, Tensor] = dict(zip(self.inputs, tensors, strict=True))
        return aten.values_of(self._nodes, known, floats, tensors[0].device)

    def without_autograd(self) -> Run:
        """The quickest way to call it when no gradient is wanted."""
        as_they_come = [
            (slot, None) for slot in range(len(self.inputs), len(self.inputs) + len(self.results))
        ]
        return self.schedule if self._outputs == as_they_come and not self.updated else self._run

    def _run(self, tensors: Sequence[Tensor], floats: Sequence[float] = ()) -> list[Tensor]:
        values = [*tensors, *self.schedule(tensors, floats)]
        if self.updated:
            _mark_changed([tensors[index] for index in self.updated])
        return [
            values[slot] if view is None else strided_view(view, values[slot])
            for slot, view in self._outputs
        ]

    def _with_autograd(self, tensors: Sequence[Tensor], floats: Sequence[float]) -> list[Tensor]:
        training = self._training(tuple(each.requires_grad for each in tensors))
        values = [*tensors, *training(tensors, floats)]
        return [
            values[slot] if view is None else aten.view_of(view, values[slot])
            for slot, view in self._outputs
        ]


def _write(target: Input, value: Node) -> Node:
    return Write(target.shape, target.dtype, target.strides, (value,), target)


def _mark_changed(tensors: Sequence[Tensor]) -> None:
    torch.autograd.graph.increment_version([each for each in tensors if not each.is_inference()])


class _Training:
    """For one choice of the inputs that need gradients."""

    def __init__(self, compiled: Compiled, needs: Sequence[bool]) -> None:
        self._compiled, inputs, updates = compiled, compiled.inputs, compiled.updates
        self.wanted = [each for each, is_wanted in zip(inputs, needs, strict=True) if is_wanted]
        roots = list(dict.fromkeys([*compiled.results, *updates.values()]))
        self.live = autodiff.dependents(self.wanted, roots)
        kept_by_value = _by_value(self._worth_keeping(roots))
        available = {*inputs, *kept_by_value}
        seeds: dict[Node, Node] = {each: Input.like(each) for each in roots if each in self.live}
        grads = [each for each in autodiff.gradients(seeds, self.wanted) if each is not None]
        needed = [
            each for each in nodes.ancestry(grads, available.__contains__) if each in available
        ]
        self._stand_ins = {each: kept_by_value.get(each, each) for each in needed}
        self._originals = list(dict.fromkeys(self._stand_ins.values()))
        self.saved = [self._safe_to_save(node) for node in self._originals]
        self.live |= autodiff.dependents(self.wanted, self.saved)

        # Autograd must see an update that it has a part in. The kernel can make any other.
        self._copied = {
            target: value
            for target, value in updates.items()
            if value in self.live or target in self.live or target in self.saved
        }
        self._written = [target for target in updates if target not in self._copied]
        kept = (each for each in self.saved if each not in inputs)
        self.results = list(dict.fromkeys([*compiled.results, *self._copied.values(), *kept]))
        writes = [_write(target, updates[target]) for target in self._written]
        self.schedule = Schedule(inputs, [*self.results, *writes])
        self._slots = {node: slot for slot, node in enumerate([*inputs, *self.results])}
        self._backwards: Bounded[Any, tuple[Compiled, list[int]]] = Bounded(_BACKWARD_VARIANTS)

    def _safe_to_save(self, node: Node) -> Node:
        compiled = self._compiled
        is_exposed = node in compiled.inputs or node in compiled.results
        is_safe = compiled.pinned is None or not is_exposed or node in compiled.pinned
        return node if is_safe else nodes.copy(node)

    def _worth_keeping(self, roots: list[Node]) -> list[Node]:
        """Not a plain result, which its receiver may well change in place."""
        if not self._compiled.save_matmuls:
            return []
        products = [each for each in nodes.ancestry(roots) if isinstance(each, nodes.Product)]
        stored = self._compiled.schedule.stored if products else []
        return products + [each for each in stored if each not in roots]

    def __call__(self, tensors: Sequence[Tensor], floats: Sequence[float]) -> list[Tensor]:
        inputs = list(tensors)
        for target in self._copied.keys() & self.saved:
            inputs[self._slots[target]] = _twin(tensors[self._slots[target]])
        values = [*tensors, *_Function.apply(self, floats, *inputs)] if self.results else [*tensors]
        if not self.results:
            self.schedule(tensors, floats)
        for target, value in self._copied.items():
            values[self._slots[target]].copy_(values[self._slots[value]])
        _mark_changed([tensors[self._slots[target]] for target in self._written])
        return values[len(tensors) :]

    def to_save(self, values: Sequence[Tensor]) -> list[Tensor]:
        return [values[self._slots[node]] for node in self.saved]

    def backward(
        self, saved: Sequence[Tensor], grads: Sequence[Tensor | None], floats: Sequence[float]
    ) -> list[Tensor | None]:
        key = tuple(None if each is None else each.stride() for each in grads)
        if (entry := self._backwards.get(key)) is None:
            entry = self._backwards.put(key, self._differentiate(grads))
        compiled, slots = entry
        # A hook may hand a saved tensor back in another layout.
        tensors = [_laid_out(each, node) for each, node in zip(saved, self._originals, strict=True)]
        present = [each for each in grads if each is not None]
        is_mapped = private_torch.transform_is_active() or any(
            map(private_torch.is_batched, present)
        )
        found = (compiled.on_aten if is_mapped else compiled)([*tensors, *present], floats)
        by_slot = dict(zip(slots, found, strict=True))
        return [by_slot.get(slot) for slot in range(len(self._compiled.inputs))]

    def _differentiate(self, grads: Sequence[Tensor | None]) -> tuple[Compiled, list[int]]:
        pairs = zip(self.results, grads, strict=True)
        seeds = {node: Input.like(grad) for node, grad in pairs if grad is not None}
        found = zip(self.wanted, autodiff.gradients(seeds, self.wanted), strict=True)
        present = {node: grad for node, grad in found if grad is not None}
        saved = {each: Input.like(each) for each in self._originals}
        outputs = as_gradients_of(list(present), list(present.values()))
        copies = nodes.rebuilt(
            outputs, {node: saved[kept] for node, kept in self._stand_ins.items()}
        )
        compiled = Compiled([*saved.values(), *seeds.values()], [copies[each] for each in outputs])
        return compiled, [self._slots[each] for each in present]


def _by_value(kept: Sequence[Node]) -> dict[Node, Node]:
    """A kept copy of a ReLU serves for the ReLU too, whose input then need not be kept."""
    found = {each: each for each in kept}
    for each in kept:
        node = each
        while isinstance(node, nodes.Pointwise) and node.op == "copy":
            node = node.sources[0]
        if isinstance(node, nodes.Pointwise) and node.op == "relu" and node.strides == each.strides:
            found.setdefault(node, each)
    return found


def as_gradients_of(inputs: Sequence[Node], grads: Sequence[Node]) -> list[Node]:
    """In their inputs' dtypes and layouts. None aliases another, as autograd adds into them."""
    made: dict[tuple[object, ...], Node] = {}
    results = []
    for node, grad in zip(inputs, grads, strict=True):
        strides = layouts.strides_in(node.order, node.shape)
        if (key := (grad, node.dtype, strides)) not in made:
            own = nodes.stored_as(grad, node.dtype, strides)
            is_shared = any(own.base is each.base for each in made.values())
            is_borrowed = own is not own.base and (
                not own.base.sources or own.numel != own.base.numel
            )
            is_twice_a_view = own is not own.base and sum(each is grad for each in grads) > 1
            made[key] = (
                nodes.copy(own, strides=strides)
                if is_shared or is_borrowed or is_twice_a_view
                else own
            )
        results.append(made[key])
    return results


def _twin(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _laid_out(tensor: Tensor, node: Node) -> Tensor:
    if tensor.stride() == node.strides or layouts.same_layout(
        node.shape, node.strides, tensor.stride()
    ):
        return tensor
    distinct = tuple(slice(None if step else 1) for step in node.strides)
    twin = aten.blank_for(node, tensor.device)
    twin[distinct].copy_(tensor[distinct])
    return twin


class _Function(torch.autograd.Function):
    """What is kept for backward is among the outputs, so that double backward passes through it."""

    @staticmethod
    def forward(ctx: Any, training: _Training, floats: Sequence[float], *tensors: Tensor) -> Any:
        results = training.schedule(tensors, floats)
        ctx.training, ctx.floats = training, floats
        ctx.save_for_backward(*training.to_save([*tensors, *results]))
        pairs = zip(results, training.results, strict=True)
        ctx.mark_non_differentiable(*(each for each, node in pairs if node not in training.live))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *ctx.training.backward(ctx.saved_tensors, grads, ctx.floats)
