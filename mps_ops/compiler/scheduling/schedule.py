"""Runs a graph's groups as one plan, in one call of the operator mps_ops::_fused."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass

import torch
from torch import Tensor

from mps_ops.compiler.ir import aten, composites, layouts, nodes, traversal
from mps_ops.compiler.ir.nodes import Input, Node, SliceStore
from mps_ops.compiler.ir.split_reductions import ReductionSplitter
from mps_ops.compiler.scheduling.groups import Group
from mps_ops.compiler.scheduling.partition import partition
from mps_ops.runtime import dispatch, private_torch, thunks
from mps_ops.runtime.device import required_device
from mps_ops.runtime.plan import Plan, Unsupported
from mps_ops.runtime.runtime_values import CallFloat, CallInt
from mps_ops.runtime.tensor_meta import TensorMeta

Run = Callable[..., list[Tensor]]  # (tensors, floats, ints)
RunSchedule = Callable[[int, Sequence[Tensor], Sequence[float], Sequence[int]], list[Tensor]]

# A number is never used twice, so the plan of a schedule that has gone just ages out of the cache.
_numbers = itertools.count()
_schedules: weakref.WeakValueDictionary[int, "Schedule"] = weakref.WeakValueDictionary()
_groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
_remainders: weakref.WeakKeyDictionary[Group, "Schedule"] = weakref.WeakKeyDictionary()
_without_autocast = private_torch.without_dispatch_key("AutocastMPS")


class Schedule:
    """A graph that has been cut into groups, which run in order."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        """No output is a view or an input. A new version of an input gives no result."""
        plain = composites.decomposed(outputs)
        roots = [plain.get(node, node) for node in outputs]
        splitter = ReductionSplitter(required_device().cores, traversal.ancestry(roots))
        copies = traversal.rebuilt(roots, {node: node for node in inputs}, splitter)
        if plain:
            copies = {node: copies[own] for node, own in plain.items() if own in copies}
        self.groups = partition([copies[node] for node in outputs])
        stored = {*inputs, *(node for group in self.groups for node in group.results)}
        self.stored = [node for node, copy in copies.items() if copy in stored]
        self._inputs = inputs
        self._outputs = [copies[node].storage for node in outputs if node.storage not in inputs]
        self._number = next(_numbers)
        _schedules[self._number] = self
        self._group_numbers = [next(_numbers) for _ in self.groups]
        _groups.update(zip(self._group_numbers, self.groups, strict=True))

    def bound(self) -> Run:
        """Returns a builtin that runs it."""
        run = functools.partial(target.run, self._number)
        vars(run)["schedule"] = self  # which must live for as long as it may be planned
        return run if self.groups else lambda *args: []

    def plan(self, plan: Plan, inputs: Sequence[TensorMeta], outputs: Sequence[TensorMeta]) -> None:
        """Plans a graph without matmuls for an operator that has allocated its own outputs."""
        metas = dict(zip([*self._inputs, *self._outputs], [*inputs, *outputs], strict=True))
        for group in self.groups:
            for node in group.results:
                metas[node] = metas.get(node) or plan.allocate(node.shape, node.dtype, node.strides)
            buffers = [metas[node] for node in group.buffers]
            group.plan(plan, (), buffers, [metas[node] for node in group.results])

    def _plan_with_fallbacks(
        self, plan: Plan, inputs: Sequence[TensorMeta], floats: list[CallFloat], ints: list[CallInt]
    ) -> list[TensorMeta]:
        metas = dict(zip(self._inputs, inputs, strict=True))
        for number, group in zip(self._group_numbers, self.groups, strict=True):
            operands = [_operand(plan, node, metas[node.storage]) for node in group.operands]
            buffers = [metas[node] for node in group.buffers]
            plan.label, first_step = group.label, len(plan.steps)
            try:
                results = plan_group(plan, group, operands, buffers)
            except Unsupported as why:
                del plan.steps[first_step:]
                results = [
                    plan.new_tensor(node.shape, node.dtype, node.strides) for node in group.results
                ]
                # A group that reads nothing still needs a tensor, to know its device.
                tensors = [*operands, *buffers] or [inputs[0]]
                plan.call_aten(_aten, (number, tensors, floats, ints), results, why)
            metas.update(zip(group.results, results, strict=True))
        return [metas[node] for node in self._outputs]


def plan_schedule(
    plan: Plan, number: int, tensors: Sequence[TensorMeta], floats: Sized, ints: Sized
) -> list[TensorMeta]:
    """Plans a call of mps_ops::_fused. A group that has no kernel becomes a CallAten."""
    call_floats = [CallFloat(position) for position in range(len(floats))]
    call_ints = [CallInt(position) for position in range(len(ints))]
    return _schedules[number]._plan_with_fallbacks(plan, tensors, call_floats, call_ints)


def _operand(plan: Plan, node: Node, base: TensorMeta) -> TensorMeta:
    return plan.view(base, node.shape, node.strides, node.offset) if node.offset else base


def plan_group(
    plan: Plan, group: Group, operands: Sequence[TensorMeta], buffers: Sequence[TensorMeta]
) -> list[TensorMeta]:
    for node, meta in zip(group.buffers, buffers, strict=True):
        if node.shape != meta.shape or not layouts.same_layout(
            node.shape, node.strides, meta.strides
        ):
            raise Unsupported(f"a tensor of shape {node.shape} has changed its layout")
    results = [plan.allocate(node.shape, node.dtype, node.strides) for node in group.results]
    group.plan(plan, operands, buffers, results)
    return results


@private_torch.hidden_from_dynamo
def run_on_aten(
    number: int, tensors: list[Tensor], floats: Sequence[float], ints: Sequence[int]
) -> list[Tensor]:
    """Runs one group. Each result is a tensor of its own, with exactly its node's strides."""
    group, device = _groups[number], tensors[0].device
    with _without_autocast(), private_torch.below_autograd():
        buffers = dict(zip(group.buffers, tensors[len(group.operands) :], strict=False))
        known = {node: buffers[node.storage] for node in group.loaded}
        if group.call:
            pairs = zip(group.operands, tensors, strict=False)
            operands = (tensor.as_strided(node.shape, node.strides) for node, tensor in pairs)
            found = aten.results_of(group.call, operands, floats, ints)
            found = found or [tensors[0].new_empty(0).float()]
            return _with_epilogue(group, group.call, found, known, floats)
        stores = [root for root in group.roots if isinstance(root, SliceStore)]
        needed = [*group.results, *(node for store in stores for node in store.sources[::2])]
        values = dict(zip(needed, aten.evaluate(needed, known, floats, device), strict=True))
        for store in stores:
            aten.store(store, buffers[store.target.storage], values, ints)
        return [values[node] for node in group.results]


def _with_epilogue(
    group: Group,
    call: Node,
    found: Sequence[Tensor],
    known: dict[Node, Tensor],
    floats: Sequence[float],
) -> list[Tensor]:
    """Finishes a kernel call that ATen has run. The epilogue is still fused, on its own."""
    own = [call, *(node for node in group.results if isinstance(node, nodes.Output))]
    values = dict(zip(own, map(aten.laid_out, found, own), strict=True))
    if others := [node for node in group.results if node not in values]:
        if group not in _remainders:
            inputs: dict[Node, Node] = {node: Input.like(node) for node in (call, *known)}
            copies = traversal.rebuilt(others, inputs)
            _remainders[group] = Schedule(list(inputs.values()), [copies[node] for node in others])
        rest = _remainders[group].bound()([values[call], *known.values()], floats, ())
        values.update(zip(others, rest, strict=True))
    return [values[node] for node in group.results]


def _fake(number: int, tensors: Sequence[Tensor], floats: object, ints: object) -> list[Tensor]:
    """Modes such as opcheck's repeat a real call on fake tensors."""
    blank = tensors[0].new_empty_strided
    return [blank(x.shape, x.strides, dtype=x.dtype) for x in _schedules[number]._outputs]


_SIGNATURE = "(int number, Tensor[] tensors, float[] floats, int[] ints) -> Tensor[]"
_aten = dispatch.define_fallback(f"_aten_group{_SIGNATURE}", run_on_aten)
_fused = dispatch.define(f"_fused{_SIGNATURE}")
dispatch.implement(_fused, plan_schedule, label="fuse", runtime_ints=["ints"])
_library = torch.library.Library("mps_ops", "FRAGMENT")
_library.impl(_fused, torch.library.fallthrough_kernel, "Autograd")  # see compiler/compiled.py
torch.library.register_fake(_fused, _fake, lib=_library)


@dataclass
class Target:
    """Says where schedules run. Benchmarks point it at an NVIDIA GPU, or at the meta device."""

    device_type: str
    run: RunSchedule


target = Target("mps", private_torch.bare_call(_fused))
thunks.MODE_READERS.append(functools.partial(getattr, target, "run"))


@contextlib.contextmanager
def retargeted(device_type: str, run: RunSchedule) -> Iterator[None]:
    before = target.device_type, target.run
    target.device_type, target.run = device_type, run
    try:
        yield
    finally:
        target.device_type, target.run = before
