"""Runs a whole function as fused regions, with ATen calls between them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mps_ops.compiler.lowering.rules import Options
from mps_ops.compiler.trees import leaves, mapped
from mps_ops.frontend.calls import Call, Ref, Role
from mps_ops.frontend.region import Region
from mps_ops.runtime import tracing
from mps_ops.runtime.thunks import Site, Slot, Thunks, Values


class _Fused(NamedTuple):
    region: Region
    reads: list[Ref]
    results: list[Ref]


class Script:
    def __init__(
        self,
        inputs: Sequence[Ref],
        calls: Sequence[Call],
        outputs: Sequence[object],
        options: Options,
    ) -> None:
        """Each output is a Ref, or a container of them."""
        self._inputs, self._outputs = list(inputs), list(outputs)
        # We go from the end, so that we know what is still to be read.
        self._steps: list[Call | _Fused] = []
        returned, runs = leaves(Ref, outputs), _in_runs(calls)
        live = set(returned)
        # A lone region takes the function's own order, so that it can stand for the function.
        order = [*inputs, *returned] if len(runs) == 1 else []
        for run in reversed(runs):
            self._steps.append(run if isinstance(run, Call) else _fused(run, live, order, options))
            live.update(self._steps[-1].reads)
        self._steps.reverse()
        self.run = self._as_thunks()

    def _as_thunks(self) -> Thunks:
        thunks = Thunks(len(self._inputs))
        slots: dict[Ref, Slot] = dict(zip(self._inputs, thunks.arguments, strict=True))
        for step in self._steps:
            if isinstance(step, _Fused):
                site = Site(step.region.thunks_for, step.region.runtime_ints)
                found = thunks.call_many(len(step.results), site, *map(slots.get, step.reads))
                slots.update(zip(step.results, found, strict=True))
                continue
            args, kwargs = mapped(Ref, slots.get, (step.args, dict(step.kwargs)))
            slots[step.result] = thunks.call(step.function, *args, kwargs=kwargs, cause=step.cause)
            if step.reason is not None:  # only now, so that bad arguments get ATen's own error
                thunks.call(tracing.report_fallback, step.name, step.reason, step.cause)
        return thunks.finish(mapped(Ref, slots.get, self._outputs))

    @property
    def aten_calls(self) -> list[Call]:
        return [step for step in self._steps if isinstance(step, Call) and step.role is Role.ATEN]

    def runner_for(self, values: Values) -> Callable[[Values], Values]:
        """Returns a runner for arguments of this signature. A lone region's saves a check."""
        step = self._steps[0] if len(self._steps) == 1 else None
        if isinstance(step, _Fused) and step[1:] == (self._inputs, self._outputs):
            thunks, is_lasting = step.region.thunks_for(values)
            if is_lasting and not thunks.writes:
                return thunks
        return self.run


def _in_runs(calls: Sequence[Call]) -> list[Call | list[Call]]:
    """An ATen call that is unrelated to the run in hand goes before it, and so does not cut it."""
    steps: list[Call | list[Call]] = []
    run: dict[Ref, Call] = {}
    has_a_start = has_a_write = False
    for call in calls:
        reads_the_run = not run.keys().isdisjoint(call.reads)
        joins = call.role is Role.FUSABLE or (call.role is Role.PYTHON and reads_the_run)
        may_pass = call.role is Role.PYTHON or (
            not reads_the_run and call.only_computes and not has_a_write
        )
        # A run of many layers would be lowered whole at each new size. Equal runs are lowered once.
        if run and ((call.starts_a_layer and has_a_start) or not (joins or may_pass)):
            steps.append(list(run.values()))
            run, has_a_start, has_a_write = {}, False, False
        if joins:
            run[call.result] = call
            has_a_start |= call.starts_a_layer
            has_a_write |= call.may_change_tensors
        else:
            steps.append(call)
    return [*steps, list(run.values())] if run else steps


def _fused(calls: list[Call], live: set[Ref], order: Sequence[Ref], options: Options) -> _Fused:
    made = [call.result for call in calls]
    own, reads = set(made), [ref for call in calls for ref in call.reads]
    needed = set(reads) - own
    # Apart from `order`, they come in the order of use, which is the same in equal layers.
    reads = [ref for ref in dict.fromkeys([*order, *reads]) if ref in needed]
    results = [ref for ref in dict.fromkeys([*order, *made]) if ref in own and ref in live]
    return _Fused(Region.of(reads, calls, results, options), reads, results)
