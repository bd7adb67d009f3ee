"""A run of fusable calls. It is lowered and scheduled once for each signature of its arguments."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from mps_ops.compiler.compiled import Compiled
from mps_ops.compiler.ir import autodiff
from mps_ops.compiler.ir.nodes import Input, Node, Scalar, Unfusable, float_node
from mps_ops.compiler.lowering import Lowering
from mps_ops.compiler.lowering.rules import RULES, Options
from mps_ops.compiler.trees import leaves, mapped
from mps_ops.frontend.calls import Call, Ref, autocast_dtype, is_ours, node_for
from mps_ops.frontend.saving import saved_by_eager
from mps_ops.runtime import private_torch, tracing
from mps_ops.runtime.bounded import Bounded
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.runtime_values import CallInt
from mps_ops.runtime.tensor_meta import TensorMeta

SIGNATURES_KEPT = 256
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
NO_SIGNATURE = (TypeError, RuntimeError)  # raised for an argument with no hash, or no strides

Runner = Callable[[Sequence[Any]], Sequence[Any]]

_shared: weakref.WeakValueDictionary[Any, "Region"] = weakref.WeakValueDictionary()


def ambient_modes() -> tuple[Any, ...]:
    return is_grad_enabled(), autocast_dtype(), torch.get_default_dtype()


def signature_of(values: Sequence[Any]) -> tuple[Any, ...]:
    """Returns all that a lowering depends on. A float's value is no part of that."""
    key: list[Any] = [ambient_modes()]
    for value in values:
        kind = type(value)
        if kind in PLAIN_TENSORS:
            key += value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        elif kind is float:
            key.append(float)
        else:
            key += kind, None if isinstance(value, Tensor) else value
    return tuple(key)


class Region:
    def __init__(self, calls: Sequence[Call], outputs: Sequence[Ref], options: Options) -> None:
        """The slots count its arguments first, and then its calls."""
        self._calls, self._outputs, self._options = calls, outputs, options
        self._runners: Bounded[Any, Runner] = Bounded(SIGNATURES_KEPT)
        self._runtime_ints = _runtime_int_slots(calls, outputs)

    @classmethod
    def of(
        cls, inputs: Sequence[Ref], calls: Sequence[Call], outputs: Sequence[Ref], options: Options
    ) -> "Region":
        """Equal layers of a model get the same one, and so are planned once."""
        own = {
            ref: Ref(slot) for slot, ref in enumerate([*inputs, *(call.result for call in calls)])
        }
        renumbered = []
        for call in calls:
            args, kwargs = mapped(Ref, own.__getitem__, (call.args, call.kwargs))
            renumbered.append(call._replace(args=args, kwargs=kwargs, result=own[call.result]))
        results = tuple(own[ref] for ref in outputs)
        spelt = tuple((call.function, repr((call.args, call.kwargs))) for call in renumbered)
        return _shared.setdefault(
            (len(inputs), spelt, results, options), cls(renumbered, results, options)
        )

    def __call__(self, *values: Any) -> Sequence[Any]:
        if private_torch.transform_is_active():
            return self.on_aten(values, "torch.func or forward-mode AD is active")
        return self.cached_runner(values)(values)

    def cached_runner(self, values: Sequence[Any]) -> Runner:
        """Returns a runner that serves all arguments of the same signature."""
        try:
            key = signature_of(self._without_runtime_ints(values) if self._runtime_ints else values)
            runner = self._runners.get(key)
        except NO_SIGNATURE:
            return lambda values: self.on_aten(values, "an argument has no strides, or no hash")
        return runner or self._runners.put(key, self._new_runner(values))

    def _without_runtime_ints(self, values: Sequence[object]) -> list[object]:
        return [
            CallInt(self._runtime_ints.index(slot)) if slot in self._runtime_ints else value
            for slot, value in enumerate(values)
        ]

    def _new_runner(self, values: Sequence[Any]) -> Runner:
        try:
            return self._lower(values)
        except Unfusable as declined:
            reason, cause = str(declined), declined.cause
            return lambda values: self.on_aten(values, reason, cause)

    def on_aten(
        self, values: Sequence[Any], reason: str, cause: Cause = Cause.UNSUPPORTED
    ) -> list[Any]:
        """Runs the calls and only then reports, so that bad arguments get ATen's own error."""
        known = list(values)
        for call in self._calls:
            args, kwargs = call.arguments(known)
            known.append(call.function(*args, **kwargs))
        if any(map(is_ours, values)):
            tracing.report_fallback("fuse", reason, cause)
        return [known[ref.slot] for ref in self._outputs]

    def _lower(self, values: Sequence[Any]) -> Runner:
        known: list[Any] = []
        floats: list[int] = []
        for place, value in enumerate(self._without_runtime_ints(values)):
            if isinstance(value, Tensor) and type(value) not in PLAIN_TENSORS:
                raise Unfusable(f"a tensor is a {type(value).__name__}")
            if isinstance(value, Tensor):
                value = node_for(value, len(floats))
            known.append(float_node(len(floats)) if type(value) is float else value)
            floats += [place] * isinstance(known[-1], Scalar)
        tensors = [place for place, node in enumerate(known) if isinstance(node, Input)]

        records = is_grad_enabled() and any(values[place].requires_grad for place in tensors)
        lowering = Lowering(self._options, autocast_dtype(), records)
        lowering.ints += [0] * len(self._runtime_ints)
        lowered = []
        for call in self._calls:
            args, kwargs = mapped(Node, lowering.memory.current, call.arguments(known))
            known.append(lowering.call(call.function, args, kwargs))
            lowered.append((call, args, known[-1]))
        results = mapped(
            Node, lowering.memory.as_output, [known[ref.slot] for ref in self._outputs]
        )
        outputs = leaves(Node, results)
        if not tensors or any(isinstance(node.base, Scalar) for node in outputs):
            raise Unfusable("a result is on the CPU")
        needs = [records and values[place].requires_grad for place in tensors]
        wanted = [known[place] for place in itertools.compress(tensors, needs)]
        compiled = Compiled(
            [known[place] for place in tensors],
            outputs,
            lowering.memory.updated_inputs,
            save_matmuls=self._options.save_matmuls,
            pinned=_pinned(lowered, wanted) if self._options.save_matmuls else None,
        )
        compiled.prepare(needs)
        return self._runner(compiled, records, tensors, floats, lowering.ints, results, len(values))

    def _runner(
        self,
        compiled: Compiled,
        records: bool,
        tensors: list[int],
        floats: list[int],
        ints: list[int],
        results: list[Any],
        count: int,
    ) -> Runner:
        run = compiled if records else compiled.without_autograd()
        is_flat = all(isinstance(result, Node) for result in results)
        if is_flat and len(tensors) == count and not compiled.updated and not ints:
            return run
        constants = ints[len(self._runtime_ints) :]

        def runner(values: Sequence[Any]) -> Sequence[Any]:
            inputs = [values[place] for place in tensors]
            for changed, other in itertools.product(compiled.updated, range(len(inputs))):
                if changed != other and _may_overlap(inputs[changed], inputs[other]):
                    return self.on_aten(
                        values, "it updates a tensor that overlaps another argument"
                    )
            changing = [values[slot] for slot in self._runtime_ints]
            found = run(inputs, [float(values[place]) for place in floats], changing + constants)
            remaining = iter(found)
            return found if is_flat else mapped(Node, lambda _: next(remaining), results)

        return runner


def _runtime_int_slots(calls: Sequence[Call], outputs: Sequence[Ref]) -> list[int]:
    """Returns the arguments that serve only as run-time ints, and so need no plan of their own."""
    uses = Counter([*outputs, *(ref for call in calls for ref in call.reads)])
    as_ints: Counter[Ref] = Counter()
    for call in calls:
        if rule := RULES.get(call.function):
            as_ints.update(leaves(Ref, rule.runtime_ints(call.args, call.kwargs)))
    first_result = calls[0].result.slot
    return [ref.slot for ref in as_ints if as_ints[ref] == uses[ref] and ref.slot < first_result]


def _pinned(lowered: Sequence[tuple[Call, Any, Any]], wanted: Sequence[Node]) -> set[Node]:
    """Returns the tensors that eager code could not change before backward either."""
    if not wanted:
        return set()
    live = autodiff.dependents(wanted, leaves(Node, [result for *_, result in lowered]))
    return {
        node.base
        for call, args, result in lowered
        if not call.may_change_tensors or call.name == "batch_norm"
        for node in saved_by_eager(call.name, args, result, live)
    }


def _may_overlap(first: Tensor, second: Tensor) -> bool:
    if not private_torch.shares_storage(first, second):
        return False
    (start, end), (other_start, other_end) = _bytes_of(first), _bytes_of(second)
    return start < other_end and other_start < end


def _bytes_of(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + TensorMeta.of(tensor).span * tensor.element_size()
