"""Calls a function through its recordings. It finds the right one, or makes it."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, device, dtype, is_grad_enabled

from mps_ops.compiler.lowering.rules import Options
from mps_ops.frontend import checkpointing
from mps_ops.frontend.calls import is_ours
from mps_ops.frontend.region import (
    NO_SIGNATURE,
    PLAIN_TENSORS,
    SIGNATURES_KEPT,
    ambient_modes,
    signature_of,
)
from mps_ops.frontend.tracing import allowlist, arguments, tracer
from mps_ops.frontend.tracing.guards import Guards
from mps_ops.frontend.tracing.recording import Inputs, Recording, record
from mps_ops.runtime import private_torch, settings, tracing
from mps_ops.runtime.bounded import Bounded

_STATES_KEPT = 8  # training and eval, say
_MOST_FAILURES_IN_A_ROW = 4
_CONSTANT_BYTES_KEPT = 2**26
_SIMPLE = {*PLAIN_TENSORS, float, int, bool, str, type(None), dtype, device}

Replay = Callable[[Sequence[Any]], Any]


class _Entry(NamedTuple):
    replay: Replay | str  # or why the function itself must run
    context: object = None  # the arguments' layout, and the modes
    is_like: Callable[..., bool] | None = None  # quicker than a signature


class _State:
    """All that is known of the function for one state of Python."""

    def __init__(self, guards: Guards) -> None:
        self.guards, self.check = guards, guards.compile()
        self.entries: Bounded[Any, _Entry] = Bounded(SIGNATURES_KEPT)
        self.recordings: Bounded[Any, Recording | str] = Bounded(SIGNATURES_KEPT)
        self._latest = _Entry("")

    def find(self, form: object, values: Sequence[Any]) -> Replay | str | None:
        replay, context, is_like = self._latest
        if is_like and context == (form, ambient_modes()) and is_like(*values):
            return replay
        try:
            entry = self.entries.get(_key_of(form, values))
        except NO_SIGNATURE:
            return "an argument has no strides, or no hash"
        self._latest = entry or self._latest
        return entry and entry.replay

    def recording_for(self, form: object, values: Sequence[Any]) -> Recording | str | None:
        keys = _recording_keys(form, values).values()
        return next((self.recordings[key] for key in keys if key in self.recordings), None)

    def add(self, recording: Recording | str, form: object, values: Sequence[Any]) -> None:
        reads = True, False
        if not isinstance(recording, str):
            reads = recording.reads_sizes, recording.reads_floats
            self._make_room_for(recording)
        self.recordings.put(_recording_keys(form, values)[reads], recording)

    def _make_room_for(self, recording: Recording) -> None:
        """A function that builds a mask has a new one for each size."""
        kept = [old for old in self.recordings.values() if not isinstance(old, str)]
        sizes = {id(tensor): tensor.nbytes for r in (*kept, recording) for tensor in r.constants}
        if sum(sizes.values()) > _CONSTANT_BYTES_KEPT:
            self.recordings.clear()
            self.entries.clear()

    def replay_of(
        self, recording: Recording | str, form: object, values: Sequence[Any]
    ) -> Replay | str:
        replay = recording if isinstance(recording, str) else _replay_of(recording, values)
        if isinstance(recording, str) or not recording.reads_floats:
            is_like = None if _ties(values) else private_torch.likeness_check(values)
            entry = _Entry(replay, (form, ambient_modes()), is_like)
            self._latest = self.entries.put(_key_of(form, values), entry)
        return replay


class _Choice(NamedTuple):
    """How one call runs."""

    replay: Replay | str
    state: _State | None = None
    tensors: tuple[Tensor, ...] = ()  # those that the state's guards fetched


class Recordings:
    """Of one function, or of one module's forward. A copy, or a pickle, of this is None."""

    def __init__(self, label: str, options: Options, owner: int = 0) -> None:
        self.owner = owner
        self._label, self._options = label, options
        self._states: list[_State] = []
        self._failures_in_a_row = 0
        self._lock = threading.RLock()

    def __reduce__(self) -> Any:
        return type(None), ()

    def call(self, roots: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`roots` is the function, and then its `self` if it has one.

        Every call pays for each step up to the replay.
        """
        if private_torch.jit_is_tracing():
            return roots[0](*roots[1:], *args, **kwargs)
        is_usual = not (
            kwargs
            or not _SIMPLE.issuperset(map(type, args))
            or private_torch.modes_intervene()
            or (is_grad_enabled() and private_torch.saved_tensor_hooks(False))
        )
        replay: Replay | str | None = None
        for state in self._states if is_usual else ():
            if (tensors := state.check(roots)) is not None:
                values = args + tensors
                if (replay := state.find(None, values)) is not None:
                    self._failures_in_a_row = 0
                    break
        if replay is None:
            inputs = _inputs_of(roots, args, kwargs)
            replay, _, tensors = self._choose_as_before(inputs)
            values = inputs.leaves + tensors
        if not isinstance(replay, str):
            return replay(values)
        # The function runs first, so that bad arguments get ATen's own error.
        result = roots[0](*roots[1:], *args, **kwargs)
        is_fallback = replay and not self._options.require_full_fusion
        if is_fallback and any(map(is_ours, (*values, *arguments.flatten(result)[0]))):
            tracing.report_fallback(self._label, replay)
        return result

    def _choose_as_before(self, inputs: Inputs) -> _Choice:
        """In a checkpoint's recomputation, repeats the choice of its forward pass."""
        hooks = private_torch.saved_tensor_hooks(False) if is_grad_enabled() else None
        if hooks is None:
            return self._choose(inputs)
        if (earlier := checkpointing.earlier_choice(hooks[0], self)) is not None:
            return _repeated(earlier[0], earlier[1], inputs) or self._choose(inputs)
        choice = self._choose(inputs)
        # Weak references, since such a tensor's graph may hold the checkpoint.
        held = choice._replace(tensors=()), list(map(weakref.ref, choice.tensors))
        checkpointing.note_choice(hooks[0], self, held)
        return choice

    def _choose(self, inputs: Inputs) -> _Choice:
        if reason := private_torch.intervening_mode():
            return _Choice(reason)
        with_axes = [leaf for leaf in inputs.leaves if isinstance(leaf, Tensor) and leaf.dim()]
        if with_axes and not any(map(is_ours, with_axes)):
            return _Choice("")
        with self._lock:
            for state in self._states:
                tensors = state.check(inputs.roots)
                if tensors is not None and (found := _look_up(state, inputs, tensors)):
                    self._failures_in_a_row = 0
                    return found
            return self._record(inputs)

    def _record(self, inputs: Inputs) -> _Choice:
        recording, guards, tensors, *_ = record(inputs, self._options)
        if isinstance(recording, str):
            if self._options.require_full_fusion:
                message = f"{self._label} runs its own forward: {recording}"
                settings.debug(settings.LAUNCHES, message)
            guards, tensors = self._guards_for_failure(guards, tensors)
        else:
            self._failures_in_a_row = 0
        state = next((state for state in self._states if state.guards.is_like(guards)), None)
        if state is None:
            state = _State(guards)
            self._states = [state, *self._states[: _STATES_KEPT - 1]]
        form, values = _form_of(inputs), inputs.leaves + tensors
        try:
            state.add(recording, form, values)
        except NO_SIGNATURE:
            return _Choice("an argument has no strides, or no hash")
        return _Choice(state.replay_of(recording, form, values), state, tensors)

    def _guards_for_failure(
        self, guards: Guards, tensors: tuple[Tensor, ...]
    ) -> tuple[Guards, tuple[Tensor, ...]]:
        """Gives up on a function that breaks its guards at every call, as a counter does."""
        is_new = not any(state.guards.is_like(guards) for state in self._states)
        self._failures_in_a_row += is_new
        gives_up = is_new and self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW
        return (Guards(), ()) if gives_up else (guards, tensors)


def _inputs_of(roots: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    places = [-1] * (len(roots) - 1)
    if not kwargs and _SIMPLE.issuperset(map(type, args)):
        return Inputs(args, None, roots, tuple(places))
    leaves, layout = arguments.flatten((args, kwargs))
    for place, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor) and not allowlist.is_immutable(leaf):
            roots += (leaf,)
            places.append(place)
            leaves[place] = None
    return Inputs(tuple(leaves), layout, roots, tuple(places))


def _form_of(inputs: Inputs) -> object:
    """Returns what a trace depends on besides the guards and the values. It is usually None."""
    default_device = private_torch.default_device()
    if inputs.layout is None and default_device is None:
        return None
    return inputs.layout, inputs.places, default_device


def _look_up(state: _State, inputs: Inputs, tensors: tuple[Tensor, ...]) -> _Choice | None:
    form, values = _form_of(inputs), inputs.leaves + tensors
    replay = state.find(form, values)
    if replay is None and (recording := state.recording_for(form, values)) is not None:
        replay = state.replay_of(recording, form, values)
    return None if replay is None else _Choice(replay, state, tensors)


def _repeated(
    choice: _Choice, fetched: list[weakref.ref[Tensor]], inputs: Inputs
) -> _Choice | None:
    """Makes the same choice again, on the same tensors if its guards no longer hold."""
    if choice.state is None or isinstance(choice.replay, str):
        return choice
    tensors = choice.state.check(inputs.roots)
    if tensors is None:
        tensors = tuple(tensor for ref in fetched if (tensor := ref()) is not None)
    return _look_up(choice.state, inputs, tensors) if len(tensors) == len(fetched) else None


def _key_of(form: object, values: Sequence[Any]) -> tuple[Any, ...]:
    return form, signature_of(values), _ties(values), *map(type, values)


def _recording_keys(form: object, values: Sequence[Any]) -> dict[tuple[bool, bool], object]:
    """A recording serves other sizes, and other floats, unless the function read them."""
    outline, sizes = (form, _outline(values)), _key_of(form, values)
    floats = tuple(repr(value) for value in values if type(value) is float)
    return {
        (by_size, by_floats): (outline, sizes if by_size else None, floats if by_floats else None)
        for by_size in (False, True)
        for by_floats in (False, True)
    }


def _ties(values: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """Which of the tensors are one and the same. A trace cannot tell those apart."""
    firsts: dict[int, int] = {}
    pairs = (
        (firsts.setdefault(id(value), i), i)
        for i, value in enumerate(values)
        if isinstance(value, Tensor)
    )
    return tuple(pair for pair in pairs if pair[0] != pair[1])


def _outline(values: Sequence[Any]) -> tuple[Any, ...]:
    """The signature less the sizes."""
    described = [
        (type(value), value.dim(), value.dtype, value.device, value.requires_grad)
        if type(value) in PLAIN_TENSORS
        else signature_of([value])
        for value in values
    ]
    return ambient_modes(), _ties(values), *described


def _replay_of(recording: Recording, values: Sequence[Any]) -> Replay:
    constants, rebuild = recording.constants, recording.rebuild
    if not constants and not recording.changes_modes:
        run = recording.script.runner_for(values)
        return lambda values: rebuild(run(values))

    def replay(values: Sequence[Any]) -> Any:
        modes = tracer.modes()
        try:
            return rebuild(recording.script([*values, *constants]))
        finally:
            tracer.set_modes(*modes)

    return replay
