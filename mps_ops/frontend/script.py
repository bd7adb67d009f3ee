"""Runs a whole function as fused regions, with ATen calls between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mps_ops.compiler.lowering.rules import Options
from mps_ops.frontend.calls import Call, Ref, Role
from mps_ops.frontend.region import Region, Runner
from mps_ops.runtime import tracing


class _Fused(NamedTuple):
    region: Region
    reads: list[Ref]
    results: list[Ref]


class Script:
    def __init__(
        self, inputs: Sequence[Ref], calls: Sequence[Call], outputs: Sequence[Ref], options: Options
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        # We go from the end, so that we know what is still to be read.
        self._steps: list[tuple[Call | _Fused, list[Ref]]] = []
        live = set(outputs)
        for run in reversed(_in_runs(calls)):
            step = run if isinstance(run, Call) else _fused(run, live, outputs, options)
            made = [step.result] if isinstance(step, Call) else step.results
            self._steps.insert(0, (step, list({*step.reads, *made} - live)))
            live.update(step.reads)

    @property
    def aten_calls(self) -> list[Call]:
        calls = (step for step, _ in self._steps if isinstance(step, Call))
        return [call for call in calls if call.role is Role.ATEN]

    def runner_for(self, values: Sequence[object]) -> Runner:
        """Returns a runner for arguments of this signature. A lone region's saves a lookup."""
        step = self._steps[0][0] if len(self._steps) == 1 else None
        if not isinstance(step, _Fused) or step.results != list(self._outputs):
            return self
        places = [self._inputs.index(ref) for ref in step.reads]
        runner = step.region.cached_runner([values[place] for place in places])
        if places == list(range(len(values))):
            return runner
        return lambda values: runner([values[place] for place in places])

    def __call__(self, values: Sequence[object]) -> list[Any]:
        known = {ref.slot: value for ref, value in zip(self._inputs, values, strict=True)}
        for step, dead in self._steps:
            _run(step, known)
            for ref in dead:
                del known[ref.slot]
        return [known[ref.slot] for ref in self._outputs]


def _run(step: Call | _Fused, known: dict[int, object]) -> None:
    if isinstance(step, _Fused):
        results = step.region(*[known[ref.slot] for ref in step.reads])
        known.update(zip([ref.slot for ref in step.results], results, strict=True))
        return
    args, kwargs = step.arguments(known)
    known[step.result.slot] = step.function(*args, **kwargs)
    if step.reason is not None:  # only now, so that bad arguments get ATen's own error
        tracing.report_fallback(step.name, step.reason, step.cause)


def _in_runs(calls: Sequence[Call]) -> list[Call | list[Call]]:
    """An ATen call that is unrelated to the run in hand goes before it, and so does not cut it."""
    steps: list[Call | list[Call]] = []
    run: dict[Ref, Call] = {}
    for call in calls:
        reads_the_run = not run.keys().isdisjoint(call.reads)
        if call.role is Role.FUSABLE or (call.role is Role.PYTHON and reads_the_run):
            run[call.result] = call
            continue
        may_pass = call.role is Role.PYTHON or (
            not reads_the_run
            and call.only_computes
            and not any(earlier.may_change_tensors for earlier in run.values())
        )
        if run and not may_pass:
            steps.append(list(run.values()))
            run = {}
        steps.append(call)
    return [*steps, list(run.values())] if run else steps


def _fused(calls: list[Call], live: set[Ref], outputs: Sequence[Ref], options: Options) -> _Fused:
    made = [call.result for call in calls]
    own = set(made)
    reads = sorted({ref for call in calls for ref in call.reads} - own, key=lambda ref: ref.slot)
    # These are in the function's own order, so that a lone region can stand for it.
    results = [ref for ref in dict.fromkeys([*outputs, *made]) if ref in own and ref in live]
    return _Fused(Region.of(reads, calls, results, options), reads, results)
