"""Runs a graph's groups, each as one call of the operator mps_ops::_fused."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mps_ops.compiler.ir import aten, layouts, nodes
from mps_ops.compiler.ir.nodes import Input, Node, Write
from mps_ops.compiler.ir.split_reductions import ReductionSplitter
from mps_ops.compiler.scheduling.groups import Group
from mps_ops.compiler.scheduling.partition import partition
from mps_ops.runtime import dispatch, private_torch
from mps_ops.runtime.device import required_device
from mps_ops.runtime.plan import Plan, Unsupported
from mps_ops.runtime.tensor_meta import TensorMeta

Run = Callable[..., list[Tensor]]  # (tensors, floats=())
RunGroup = Callable[[int, list[Tensor], Sequence[float]], list[Tensor]]

# A number is never used twice, so the plan of a group that has gone just ages out of the cache.
_numbers = itertools.count()
_groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
_remainders: weakref.WeakKeyDictionary[Group, "Schedule"] = weakref.WeakKeyDictionary()
_without_autocast = private_torch.without_dispatch_key("AutocastMPS")


class _Call(NamedTuple):
    number: int
    inputs: list[int]  # slots
    shifted: list[tuple[int, Node]]  # a product's operands that start inside their buffers
    released: list[int]


class Schedule:
    """Values live in slots: the inputs, and then each group's results."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        """No output is a view or an input. A Write gives no result."""
        copies = nodes.rebuilt(
            outputs, {each: each for each in inputs}, ReductionSplitter(required_device().cores)
        )
        self.groups = partition([copies[each] for each in outputs])
        results = [each for group in self.groups for each in group.results]
        slots = {node: slot for slot, node in enumerate([*inputs, *results])}
        self.stored = [node for node, copy in copies.items() if copy in slots]
        self._outputs = [slots[copies[each]] for each in outputs if not isinstance(each, Write)]
        self._calls: list[_Call] = []
        is_live = set(self._outputs)
        for group in reversed(self.groups):
            _groups[number := next(_numbers)] = group
            # With no tensor at all, the dispatcher would know no device.
            reads = [slots[each.base] for each in (*group.operands, *group.buffers)] or [-1]
            shifted = [(i, each) for i, each in enumerate(group.operands) if each.offset]
            released = {*reads, *(slots[each] for each in group.results)} - is_live - {-1}
            self._calls.insert(0, _Call(number, reads, shifted, sorted(released)))
            is_live |= released

    def runner(self) -> Run:
        """Itself; or for a lone kernel, the same with less of Python."""
        if len(self._calls) != 1:
            return self
        number, inputs, shifted, _ = self._calls[0]
        if shifted or inputs == [-1] or len(self._outputs) != len(self.groups[0].results):
            return self
        order = [slot - min(self._outputs) for slot in self._outputs]

        def run(tensors: Sequence[Tensor], floats: Sequence[float] = ()) -> list[Tensor]:
            results = target.run(number, [tensors[slot] for slot in inputs], floats)
            return results if len(self._outputs) == 1 else [results[index] for index in order]

        return run

    def __call__(self, tensors: Sequence[Tensor], floats: Sequence[float] = ()) -> list[Tensor]:
        values: list = [*tensors]  # type: ignore[type-arg]
        for number, inputs, shifted, released in self._calls:
            arguments = [values[slot] if slot >= 0 else tensors[0] for slot in inputs]
            for index, node in shifted:
                arguments[index] = strided_view(node, arguments[index])
            values += target.run(number, arguments, floats)
            for slot in released:
                values[slot] = None
        return [values[slot] for slot in self._outputs]

    def plan(self, plan: Plan, inputs: Sequence[TensorMeta], outputs: Sequence[TensorMeta]) -> None:
        """All in one plan, for an operator that has allocated its outputs. It has no product."""
        given, metas = dict(zip(self._outputs, outputs, strict=True)), list(inputs)
        for group, call in zip(self.groups, self._calls, strict=True):
            slots = enumerate(group.results, len(metas))
            results = [given.get(i) or plan.allocate(n.shape, n.dtype, n.strides) for i, n in slots]
            group.plan(plan, (), [metas[slot] for slot in call.inputs if slot >= 0], results)
            metas += results


def strided_view(node: Node, base: Tensor) -> Tensor:
    return base.as_strided(node.shape, node.strides, base.storage_offset() + node.offset)


def plan_group(
    plan: Plan, number: int, tensors: Sequence[TensorMeta], floats: object
) -> list[TensorMeta]:
    group = _groups[number]
    operands, buffers = tensors[: len(group.operands)], tensors[len(group.operands) :]
    buffers = buffers[: len(group.buffers)]
    for node, meta in zip(group.buffers, buffers, strict=True):
        if node.shape != meta.shape or not layouts.same_layout(
            node.shape, node.strides, meta.strides
        ):
            raise Unsupported(f"a tensor of shape {node.shape} has changed its layout")
    results = [plan.allocate(each.shape, each.dtype, each.strides) for each in group.results]
    group.plan(plan, operands, buffers, results)
    return results


@private_torch.hidden_from_dynamo
def run_on_aten(number: int, tensors: list[Tensor], floats: Sequence[float]) -> list[Tensor]:
    """As from the kernel, each result is a tensor of its own, with exactly its node's strides."""
    group, device = _groups[number], tensors[0].device
    with _without_autocast(), private_torch.below_autograd():
        if group.product:
            return _product_on_aten(group, group.product, tensors, floats)
        known = dict(zip(group.buffers, tensors, strict=False))
        values = dict(
            zip(group.roots, aten.evaluate(group.roots, known, floats, device), strict=True)
        )
        for root in group.roots:
            if isinstance(root, Write):
                known[root.target].copy_(values[root])
        return [values[each] for each in group.results]


def _product_on_aten(
    group: Group, product: nodes.Product, tensors: list[Tensor], floats: Sequence[float]
) -> list[Tensor]:
    """Its epilogue is still fused, in a kernel of its own."""
    pairs = zip(product.sources, tensors, strict=False)
    result = aten.product(
        product, *(each.as_strided(node.shape, node.strides) for node, each in pairs)
    )
    if layouts.same_layout(product.shape, product.strides, result.stride()):
        result = result.as_strided(product.shape, product.strides)  # along axes of size 1 too
    else:
        result = aten.blank_for(product, result.device).copy_(result)
    others = [each for each in group.results if each is not product]
    if not others:
        return [result]
    if group not in _remainders:
        inputs: dict[Node, Node] = {each: Input.like(each) for each in (product, *group.buffers)}
        copies = nodes.rebuilt(others, inputs)
        _remainders[group] = Schedule(list(inputs.values()), [copies[each] for each in others])
    rest = iter(_remainders[group]([result, *tensors[len(group.operands) :]], floats))
    return [result if each is product else next(rest) for each in group.results]


_SIGNATURE = "(int group, Tensor[] tensors, float[] floats) -> Tensor[]"
_fused, _aten = (dispatch.define(f"{name}{_SIGNATURE}") for name in ("_fused", "_stock_fused"))
dispatch.implement(_fused, plan_group, label=lambda number, *_: _groups[number].label, aten=_aten)
_library = torch.library.Library("mps_ops", "FRAGMENT")
_library.impl(_aten, run_on_aten, "CompositeImplicitAutograd")
_library.impl(_fused, torch.library.fallthrough_kernel, "Autograd")  # see fusion/compiled.py


@dataclass
class Target:
    """Where groups run. Benchmarks point it at an NVIDIA GPU, or at the meta device."""

    device_type: str
    run: RunGroup


target = Target("mps", private_torch.bare_call(_fused))


@contextlib.contextmanager
def retargeted(device_type: str, run: RunGroup) -> Iterator[None]:
    before = target.device_type, target.run
    target.device_type, target.run = device_type, run
    try:
        yield
    finally:
        target.device_type, target.run = before
