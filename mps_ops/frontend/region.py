"""A region is a run of fusable calls. It is lowered once for each signature of its arguments."""

import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from mps_ops.compiler.compiled import Compiled
from mps_ops.compiler.ir import autodiff
from mps_ops.compiler.ir.nodes import Input, Node, Scalar, Unfusable, float_node
from mps_ops.compiler.lowering import Lowering
from mps_ops.compiler.lowering.rules import RULES, Options
from mps_ops.compiler.scheduling.schedule import target
from mps_ops.compiler.trees import leaves, mapped
from mps_ops.frontend.calls import Call, Ref, autocast_dtype, is_ours, node_for
from mps_ops.frontend.saving import saved_by_eager
from mps_ops.runtime import private_torch, stock_kernels, tracing
from mps_ops.runtime.bounded import Bounded
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.runtime_values import CallInt
from mps_ops.runtime.tensor_meta import PLAIN_TENSORS, TensorMeta
from mps_ops.runtime.thunks import Thunks, Values

SIGNATURES_KEPT = 256
NO_SIGNATURE = (TypeError, RuntimeError)  # raised for an argument with no hash, or no strides


class _Lowered(NamedTuple):
    thunks: Thunks
    tensors: Sequence[int] = ()  # the places of the arguments that are on the device
    updated: Sequence[int] = ()  # the places of those that it writes to


_shared: weakref.WeakValueDictionary[Any, "Region"] = weakref.WeakValueDictionary()


def ambient_modes() -> tuple[Any, ...]:
    return is_grad_enabled(), autocast_dtype(), torch.get_default_dtype(), target.run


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
        self._lowered: Bounded[object, _Lowered] = Bounded(SIGNATURES_KEPT)
        self.runtime_ints = _runtime_int_slots(calls, outputs)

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

    def thunks_for(self, values: Values) -> tuple[Thunks, bool]:
        """Returns how to run it, and whether that holds for all arguments of this signature."""
        on_device = [value for value in values if isinstance(value, Tensor)]
        if private_torch.transform_is_active() or any(map(private_torch.is_transformed, on_device)):
            return self._on_aten(len(values), "torch.func or forward-mode AD is active"), False
        try:
            key = signature_of(self._without_runtime_ints(values) if self.runtime_ints else values)
            lowered = self._lowered.get(key)
        except NO_SIGNATURE:
            return self._on_aten(len(values), "an argument has no strides, or no hash"), False
        if lowered is None:
            try:
                lowered = self._lower(values)
            except Unfusable as declined:
                lowered = _Lowered(self._on_aten(len(values), str(declined), declined.cause))
            self._lowered.put(key, lowered)
        if lowered.updated and _writes_overlap(values, lowered):
            reason = "it updates a tensor that overlaps another argument"
            return self._on_aten(len(values), reason), False
        return lowered.thunks, True

    def _without_runtime_ints(self, values: Sequence[object]) -> list[object]:
        return [
            CallInt(self.runtime_ints.index(slot)) if slot in self.runtime_ints else value
            for slot, value in enumerate(values)
        ]

    def _on_aten(self, count: int, reason: str, cause: Cause = Cause.UNSUPPORTED) -> Thunks:
        calls, outputs = self._calls, self._outputs

        def run(*values: object) -> list[object]:
            """Runs the calls and only then reports, so that bad arguments get ATen's own error."""
            known = list(values)
            with stock_kernels.caused_by(cause):
                for call in calls:
                    args, kwargs = call.arguments(known)
                    known.append(call.function(*args, **kwargs))
            if any(map(is_ours, values)):
                tracing.report_fallback("fuse", reason, cause)
            return [known[ref.slot] for ref in outputs]

        thunks = Thunks(count)
        return thunks.finish(thunks.call_many(len(outputs), run, *thunks.arguments))

    def _lower(self, values: Values) -> _Lowered:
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
        lowering.ints += [0] * len(self.runtime_ints)
        lowered = []
        for call in self._calls:
            args, kwargs = mapped(Node, lowering.memory.current, call.arguments(known))
            known.append(lowering.call(call.function, args, kwargs))
            lowered.append((call, args, known[-1]))
        results = mapped(
            Node, lowering.memory.as_output, [known[ref.slot] for ref in self._outputs]
        )
        final = lowering.rewritten(leaves(Node, results))
        results = mapped(Node, final, results)
        outputs = leaves(Node, results)
        if not tensors or any(isinstance(node.base, Scalar) for node in outputs):
            raise Unfusable("a result is on the CPU")
        needs = [records and values[place].requires_grad for place in tensors]
        wanted = [known[place] for place in itertools.compress(tensors, needs)]
        compiled = Compiled(
            [known[place] for place in tensors],
            outputs,
            {target: final(value) for target, value in lowering.memory.updated_inputs.items()},
            save_matmuls=self._options.save_matmuls,
            pinned={*map(final, _pinned(lowered, wanted))} if self._options.save_matmuls else None,
        )
        thunks = Thunks(len(values))
        given = thunks.arguments
        numbers = (
            tuple(thunks.call(float, given[place]) for place in floats),
            (*(given[p] for p in self.runtime_ints), *lowering.ints[len(self.runtime_ints) :]),
        )
        found = iter(compiled.add_to(thunks, [given[place] for place in tensors], numbers, needs))
        thunks.finish(mapped(Node, lambda _: next(found), results))
        return _Lowered(thunks, tensors, [tensors[index] for index in compiled.updated])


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


def _writes_overlap(values: Values, lowered: _Lowered) -> bool:
    by_storage: dict[int, list[int]] = {}
    for place in lowered.tensors:
        by_storage.setdefault(private_torch.storage_id(values[place]), []).append(place)
    return any(
        other != place and _may_overlap(values[place], values[other])
        for place in lowered.updated
        for other in by_storage[private_torch.storage_id(values[place])]
    )


def _may_overlap(first: Tensor, second: Tensor) -> bool:
    (start, end), (other_start, other_end) = _bytes_of(first), _bytes_of(second)
    return start < other_end and other_start < end


def _bytes_of(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + TensorMeta.of(tensor).span * tensor.element_size()
