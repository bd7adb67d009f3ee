"""Calls a function by replaying the recording that matches, and traces it if none does."""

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
    SIGNATURES_KEPT,
    ambient_modes,
    signature_of,
)
from mps_ops.frontend.tracing import allowlist, arguments, tracer
from mps_ops.frontend.tracing.guards import Guards
from mps_ops.frontend.tracing.proxy import Kwargs
from mps_ops.frontend.tracing.recording import Inputs, Recording, record
from mps_ops.runtime import private_torch, settings, stock_kernels, tracing
from mps_ops.runtime.bounded import Bounded
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.tensor_meta import PLAIN_TENSORS

_STATES_KEPT = 8  # for the same arguments: training and eval, say
_MOST_FAILURES_IN_A_ROW = 4
_CONSTANT_BYTES_KEPT = 2**26
_SIMPLE = {*PLAIN_TENSORS, float, int, bool, str, type(None), dtype, device}

_NO_SIGNATURE = "an argument has no strides, or no hash"

Replay = Callable[[Sequence[object]], object]
_Reads = tuple[bool, bool]  # whether a trace has read sizes, and whether floats


class _Entry(NamedTuple):
    replay: Replay | str  # a string says why the function must run eagerly
    context: object = None  # the arguments' layout, and the modes
    is_like: Callable[..., bool] | None = None  # quicker than a signature


class _State:
    """Holds the recordings and replays that share one set of guards."""

    def __init__(self, guards: Guards) -> None:
        self.guards, self.check = guards, guards.compile()
        self.entries: Bounded[object, _Entry] = Bounded(SIGNATURES_KEPT)
        self.recordings: Bounded[object, Recording | str] = Bounded(SIGNATURES_KEPT)
        self._latest = _Entry("")

    def find(self, form: object, values: Sequence[object]) -> Replay | str | None:
        replay, context, is_like = self._latest
        if is_like and context == (form, ambient_modes()) and is_like(*values):
            return replay
        try:
            entry = self.entries.get(_key_of(form, values))
        except NO_SIGNATURE:
            return _NO_SIGNATURE
        self._latest = entry or self._latest
        return entry and entry.replay

    def recording_for(self, form: object, values: Sequence[object]) -> Recording | str | None:
        keys = _recording_keys(form, values).values()
        return next((self.recordings[key] for key in keys if key in self.recordings), None)

    def add(self, recording: Recording | str, form: object, values: Sequence[object]) -> None:
        if not isinstance(recording, str):
            self._make_room_for(recording)
        self.recordings.put(_recording_keys(form, values)[_reads_of(recording)], recording)

    def _make_room_for(self, recording: Recording) -> None:
        """Bounds the constants' memory, since a function may build a new mask for each size."""
        kept = [old for old in self.recordings.values() if not isinstance(old, str)]
        constants = (tensor for held in (*kept, recording) for tensor in held.constants)
        sizes = {id(tensor): tensor.nbytes for tensor in constants}
        if sum(sizes.values()) > _CONSTANT_BYTES_KEPT:
            self.recordings.clear()
            self.entries.clear()

    def replay_of(
        self, recording: Recording | str, form: object, values: Sequence[object]
    ) -> Replay | str:
        replay = recording if isinstance(recording, str) else _replay_of(recording, values)
        if isinstance(recording, str) or not recording.reads_floats:
            is_like = None if _ties(values) else private_torch.likeness_check(values)
            entry = _Entry(replay, (form, ambient_modes()), is_like)
            self._latest = self.entries.put(_key_of(form, values), entry)
        return replay


class _Choice(NamedTuple):
    """Says how one call runs: by a replay, or eagerly for the given reason."""

    replay: Replay | str
    state: _State | None = None
    tensors: tuple[Tensor, ...] = ()  # the tensors that the state's guards fetched


class Recordings:
    """Caches the recordings of one function or forward. Copying or pickling it gives None."""

    def __init__(self, label: str, options: Options, owner: int = 0) -> None:
        self.owner = owner
        self._label, self._options = label, options
        # The key is what a trace read of the arguments, as that may decide what else it read.
        self._states: Bounded[object, list[_State]] = Bounded(SIGNATURES_KEPT)
        self._latest: _State | None = None
        self._failures_in_a_row = 0
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def call(self, roots: tuple[Any, ...], args: tuple[object, ...], kwargs: Kwargs) -> object:
        """Runs `roots[0]`, with `roots[1]` as its `self` if it has one.

        Everything up to the replay is on the hot path.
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
        state = self._latest
        if is_usual and state and (tensors := state.check(roots)) is not None:
            values = args + tensors
            if (replay := state.find(None, values)) is not None:
                self._failures_in_a_row = 0
        if replay is None:
            inputs = _inputs_of(roots, args, kwargs)
            replay, _, tensors = self._choose_as_before(inputs)
            values = inputs.leaves + tensors
        if not isinstance(replay, str):
            return replay(values)
        # The function runs first, so that bad arguments get ATen's own error.
        is_fallback, function = replay and not self._options.require_full_fusion, roots[0]
        if is_fallback and stock_kernels.open_lists:
            function = stock_kernels.caused_by(Cause.UNSUPPORTED)(function)
        result = function(*roots[1:], *args, **kwargs)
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
        # A non-leaf tensor's graph may hold the checkpoint, so a strong reference would leak it.
        held = [weakref.ref(tensor) if tensor.grad_fn else tensor for tensor in choice.tensors]
        checkpointing.note_choice(hooks[0], self, (choice._replace(tensors=()), held))
        return choice

    def _choose(self, inputs: Inputs) -> _Choice:
        if reason := private_torch.intervening_mode():
            return _Choice(reason)
        with_axes = [leaf for leaf in inputs.leaves if isinstance(leaf, Tensor) and leaf.dim()]
        if with_axes and not any(map(is_ours, with_axes)):
            return _Choice("")
        try:
            keys = _recording_keys(_form_of(inputs), inputs.leaves)
            states = [state for key in keys.values() for state in self._states.get(key, ())]
        except NO_SIGNATURE:
            return _Choice(_NO_SIGNATURE)
        with self._lock:
            for state in states:
                tensors = state.check(inputs.roots)
                if tensors is not None and (found := _look_up(state, inputs, tensors)):
                    self._failures_in_a_row = 0
                    self._try_first(state)
                    return found
            return self._record(inputs, keys, states)

    def _try_first(self, state: _State) -> None:
        """Puts the state on the fast path, unless its guards make calls that need matching args."""
        self._latest = None if state.guards.makes_calls else state

    def _record(self, inputs: Inputs, keys: dict[_Reads, object], known: list[_State]) -> _Choice:
        recording, guards, tensors, *_ = record(inputs, self._options)
        alike = (
            state for state in (self._latest, *known) if state and state.guards.is_like(guards)
        )
        state = next(alike, None)
        if isinstance(recording, str) and self._options.require_full_fusion:
            settings.debug(settings.LAUNCHES, f"{self._label} runs its own forward: {recording}")
        if not isinstance(recording, str):
            self._failures_in_a_row = 0
        elif state is None and known:
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
                guards, tensors = Guards(), ()  # Its guards fail at every call, so drop them.
        state = state or _State(guards)
        form, values = _form_of(inputs), inputs.leaves + tensors
        try:
            state.add(recording, form, values)
        except NO_SIGNATURE:
            return _Choice(_NO_SIGNATURE)
        key = keys[_reads_of(recording)]
        others = [other for other in self._states.pop(key, ()) if other is not state]
        self._states.put(key, [state, *others[: _STATES_KEPT - 1]])
        self._try_first(state)
        return _Choice(state.replay_of(recording, form, values), state, tensors)


def _reads_of(recording: Recording | str) -> _Reads:
    if isinstance(recording, str):
        return True, False
    return recording.reads_sizes, recording.reads_floats


def _inputs_of(roots: tuple[object, ...], args: tuple[object, ...], kwargs: Kwargs) -> Inputs:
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
    choice: _Choice, held: list[Tensor | weakref.ref[Tensor]], inputs: Inputs
) -> _Choice | None:
    """Makes the same choice again, on the old tensors if the new ones would change it."""
    if choice.state is None or isinstance(choice.replay, str):
        return choice
    old = tuple(item() if isinstance(item, weakref.ref) else item for item in held)
    alive = tuple(tensor for tensor in old if tensor is not None)
    for tensors in choice.state.check(inputs.roots), alive:
        found = tensors is not None and len(tensors) == len(old)
        if found and (again := _look_up(choice.state, inputs, tensors or ())):
            return again
    if len(alive) < len(old):
        raise RuntimeError(
            "mps_ops cannot recompute a checkpoint: a computed tensor that a fused module read in "
            "the forward pass has since been replaced. Put that module in convert's `skip`."
        )
    return None


def _key_of(form: object, values: Sequence[object]) -> tuple[object, ...]:
    return form, signature_of(values), _ties(values), *map(type, values)


def _recording_keys(form: object, values: Sequence[object]) -> dict[_Reads, object]:
    """Returns a key for each way to specialize a recording: on sizes, floats, both or neither."""
    outline, sizes = (form, _outline(values)), _key_of(form, values)
    floats = tuple(repr(value) for value in values if type(value) is float)
    return {
        (by_size, by_floats): (outline, sizes if by_size else None, floats if by_floats else None)
        for by_size in (False, True)
        for by_floats in (False, True)
    }


def _ties(values: Sequence[object]) -> tuple[tuple[int, int], ...]:
    """Returns the index pairs that hold the same tensor, which a trace treats as one input."""
    firsts: dict[int, int] = {}
    pairs = (
        (firsts.setdefault(id(value), i), i)
        for i, value in enumerate(values)
        if isinstance(value, Tensor)
    )
    return tuple(pair for pair in pairs if pair[0] != pair[1])


def _outline(values: Sequence[Any]) -> tuple[object, ...]:
    """Returns the signature without sizes and strides."""
    described = [
        (type(value), value.dim(), value.dtype, value.device, value.requires_grad)
        if type(value) in PLAIN_TENSORS
        else signature_of([value])
        for value in values
    ]
    return ambient_modes(), _ties(values), *described


def _replay_of(recording: Recording, values: Sequence[object]) -> Replay:
    constants, rebuild = recording.constants, recording.rebuild
    if not constants and not recording.changes_modes:
        run = recording.script.runner_for(values)
        return lambda values: rebuild(run(values))

    def replay(values: Sequence[object]) -> object:
        modes = tracer.modes()
        try:
            return rebuild(recording.script.run([*values, *constants]))
        finally:
            tracer.set_modes(*modes)

    return replay
