"""Traces a function in a sandbox, and checks that the recording captures all that it does."""

import operator
import threading
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from torch import Tensor

from mps_ops.compiler.lowering.rules import Options
from mps_ops.frontend.calls import is_ours
from mps_ops.frontend.script import Script
from mps_ops.frontend.tracing import allowlist, arguments, tracer
from mps_ops.frontend.tracing.guards import Guards, Source
from mps_ops.frontend.tracing.placeholders import (
    DependsOnData,
    Untraceable,
    is_number,
    tracing_threads,
)
from mps_ops.frontend.tracing.sandbox import Sandbox
from mps_ops.frontend.tracing.side_effects import Effect


class Inputs(NamedTuple):
    """Holds one call's flattened arguments."""

    leaves: tuple[object, ...]  # tensors and immutable values, with None where an object stood
    layout: arguments.Layout  # of (args, kwargs), or None if the leaves are the args
    roots: tuple[object, ...]  # the function, and then those objects
    places: tuple[int, ...]  # of the objects among the leaves; -1 for one that goes before them


class Recording(NamedTuple):
    script: Script  # it takes the leaves, the tensors that the guards fetch, and the constants
    constants: list[Tensor]
    rebuild: Callable[[Sequence[object]], object]  # makes the result from the script's outputs
    reads_sizes: bool
    reads_floats: bool
    changes_modes: bool


class Trace(NamedTuple):
    recording: Recording | str  # a string says why tracing failed
    guards: Guards
    tensors: tuple[Tensor, ...]  # the tensors that the guards fetch
    effects: list[Effect]
    fingerprint: str = ""  # equal for traces that record the same calls


def record(inputs: Inputs, options: Options) -> Trace:
    """Traces the function, and applies its side effects once if the options allow any."""
    trace = _trace(inputs, options)
    # A counter that the function increments would fail its guard at every call. We drop that
    # guard if a second trace, which cannot read the counter, records the same calls.
    counters = {effect.counter for effect in trace.effects if effect.counter}
    if counters and _trace(inputs, options, counters).fingerprint == trace.fingerprint:
        for source in counters:
            trace.guards.drop(source)
    for effect in trace.effects:
        effect.apply()
    return trace


def _trace(inputs: Inputs, options: Options, counters: Container[Source] = ()) -> Trace:
    recorder = tracer.Tracer(options, inputs.leaves)
    sandbox = Sandbox(recorder, counters, allows_effects=not options.require_full_fusion)
    known = recorder.state_tensors
    try:
        result = _run(sandbox, inputs)
        effects = [] if counters else sandbox.effects.found()
        if effects and options.require_full_fusion:
            raise Untraceable("it stores something outside itself")
        if not any(map(is_ours, (*inputs.leaves, *known))):
            raise Untraceable("it has no tensor on the GPU")
        recording, fingerprint = _recording_of(result, recorder, options)
        return Trace(recording, sandbox.guards, tuple(known), effects, fingerprint)
    except Untraceable as error:
        reason = str(error)
    except Exception as error:
        is_on_the_gpu = any(map(is_ours, (*inputs.leaves, *known)))
        if isinstance(error, DependsOnData) and is_on_the_gpu and not options.require_full_fusion:
            raise
        reason = f"tracing it raised {type(error).__name__}: {error}"
    finally:
        tensors = tuple(known)
        sandbox.close()
        recorder.close()
    return Trace(reason, sandbox.guards, tensors, [])


def _run(sandbox: Sandbox, inputs: Inputs) -> object:
    recorder, leaves, first = sandbox.tracer, list(sandbox.tracer.arguments()), []
    modes = tracer.modes()
    tracing_threads.add(threading.get_ident())
    try:
        with recorder:
            function, *objects = (
                sandbox.wrap(root, f"roots[{index}]") for index, root in enumerate(inputs.roots)
            )
            for place, wrapped in zip(inputs.places, objects, strict=True):
                if place < 0:
                    first.append(wrapped)
                else:
                    leaves[place] = wrapped
            given = inputs.layout and arguments.unflatten(leaves, inputs.layout)
            args, kwargs = given or (leaves, {})
            before = arguments.flatten((args, kwargs))
            result = function(*first, *args, **kwargs)
        recorder.note_modes()
    finally:
        tracing_threads.discard(threading.get_ident())
        tracer.set_modes(*modes)
    after = arguments.flatten((args, kwargs))
    if after[1] != before[1] or not all(map(operator.is_, after[0], before[0])):
        raise Untraceable("it changes a list or a dictionary that it is given")
    given_ids = set(map(id, arguments.mutable_containers((*args, *kwargs.values()))))
    for container in arguments.mutable_containers(result):
        if id(container) in given_ids or sandbox.has_copied(container):
            raise Untraceable("it returns a list or a dictionary that it has not made")
    return result


def _recording_of(
    result: object, recorder: tracer.Tracer, options: Options
) -> tuple[Recording, str]:
    values, layout = arguments.flatten(result)
    places = [i for i, value in enumerate(values) if _is_traced(value)]
    traced = [values[place] for place in places]
    fixed = [None if _is_traced(value) else value for value in values]
    if not all(map(allowlist.is_immutable, fixed)):
        raise Untraceable("it returns an object that is no tensor, number or plain container")
    if recorder.formats_a_tensor and any(type(value) is str for value in fixed):
        raise Untraceable("it may return the text of a tensor")
    differentiable = (isinstance(value, Tensor) and value.requires_grad for value in traced)
    if options.require_full_fusion and sum(differentiable) > 1:
        raise Untraceable("its results would share one node of autograd's graph")
    outputs = [recorder.ref_of(value) for value in traced]
    script = Script(recorder.inputs, recorder.calls, outputs, options)

    def rebuild(found: Sequence[object]) -> object:
        filled = dict(zip(places, found, strict=True))
        return arguments.unflatten((filled.get(i, value) for i, value in enumerate(fixed)), layout)

    is_flat = type(result) is tuple and all(map(_is_traced, result))
    shortcut = operator.itemgetter(0) if _is_traced(result) else tuple if is_flat else rebuild
    flags = recorder.reads_sizes, recorder.reads_floats, recorder.changes_modes
    fingerprint = repr((recorder.calls, outputs, fixed, layout, len(recorder.constants)))
    return Recording(script, recorder.constants, shortcut, *flags), fingerprint


def _is_traced(value: object) -> bool:
    return issubclass(type(value), Tensor) or is_number(value)
