"""Calls a function through its recordings. It finds the right one, or makes it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mps_ops.fusion import tracer
from mps_ops.fusion.calls import is_ours
from mps_ops.fusion.lowering.rules import Options
from mps_ops.fusion.placeholders import DependsOnData, Untraceable, is_tracing
from mps_ops.fusion.recording import Recording, record
from mps_ops.fusion.region import (
    NO_SIGNATURE,
    PLAIN_TENSORS,
    SIGNATURES_KEPT,
    ambient_modes,
    signature_of,
)
from mps_ops.fusion.state import Snapshot
from mps_ops.runtime import private_torch, settings, tracing
from mps_ops.runtime.bounded import Bounded

_STATES_KEPT = 4  # training and eval, say
_CONSTANT_BYTES_KEPT = 2**26
_SIMPLE = {*PLAIN_TENSORS, float, int, bool, str, type(None), torch.dtype, torch.device}

Replay = Callable[[Sequence[Any]], Any]


class _Entry(NamedTuple):
    replay: Replay | str  # or why the function itself must run, which is "" if that is no fallback
    context: object = None  # the arguments' layout, and the modes
    is_like: Callable[..., bool] | None = None  # quicker than a signature


class _State:
    """All that is known of the function for one state of Python."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.entries: Bounded[Any, _Entry] = Bounded(SIGNATURES_KEPT)
        self.recordings: Bounded[Any, Recording | str] = Bounded(SIGNATURES_KEPT)
        self._latest = _Entry("")

    def find(self, layout: Any, values: Sequence[Any]) -> Replay | str | None:
        replay, context, is_like = self._latest
        if is_like and context == (layout, ambient_modes()) and is_like(*values):
            return replay
        try:
            entry = self.entries.get(_key_of(layout, values))
        except NO_SIGNATURE:
            return None
        self._latest = entry or self._latest
        return entry and entry.replay

    def make_room_for(self, recording: Recording | str) -> None:
        """A function that builds a mask has a new one for each size."""
        kept = [
            each for each in (*self.recordings.values(), recording) if not isinstance(each, str)
        ]
        constants = {id(tensor): tensor.nbytes for each in kept for tensor in each.constants}
        if sum(constants.values()) > _CONSTANT_BYTES_KEPT:
            self.recordings.clear()
            self.entries.clear()

    def keep(self, replay: Replay | str, layout: Any, values: Sequence[Any]) -> None:
        is_like = None if _ties(values) else private_torch.likeness_check(values)
        entry = _Entry(replay, (layout, ambient_modes()), is_like)
        self._latest = self.entries.put(_key_of(layout, values), entry)


class Recordings:
    """Of one function, or of one module's forward. A copy, or a pickle, of this is None."""

    def __init__(self, label: str, options: Options, owner: int = 0) -> None:
        self.owner = owner
        self._label, self._options = label, options
        self._states: list[_State] = []
        self._lock = threading.RLock()

    def __reduce__(self) -> Any:
        return type(None), ()

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Each step up to the replay is paid for by every call."""
        if is_tracing() or private_torch.jit_is_tracing():
            return function(*args, **kwargs)
        leaves, layout = args, None
        if kwargs or not _SIMPLE.issuperset(map(type, args)):
            flat, layout = private_torch.flatten((args, kwargs))
            leaves = tuple(flat)
        replay: Replay | str | None = None
        if private_torch.transform_is_active():
            replay = "torch.func or forward-mode AD is active" * any(map(is_ours, leaves))
        for state in self._states:
            if replay is None and state.snapshot.holds():
                fetchers = state.snapshot.fetchers
                values = leaves + tuple([fetch() for fetch in fetchers]) if fetchers else leaves
                replay = state.find(layout, values)
        if replay is None:
            with self._lock:
                replay, values = self._make(function, leaves, layout)
        if not isinstance(replay, str):
            return replay(values)
        result = function(*args, **kwargs)  # first, so that bad arguments get stock's own error
        if replay and not self._options.for_models:
            tracing.report_fallback(self._label, replay)
        return result

    def _make(
        self, function: Callable[..., Any], leaves: Sequence[Any], layout: Any
    ) -> tuple[Replay | str, tuple[Any, ...]]:
        """And the values for it."""
        objects = [
            each for each in leaves if type(each) not in _SIMPLE and not isinstance(each, Tensor)
        ]
        if objects and self._options.for_models:
            return f"it is given a {type(objects[0]).__name__}", ()
        snapshot = Snapshot([function, *objects])
        state_tensors = [fetch() for fetch in snapshot.fetchers]
        values = *leaves, *state_tensors
        try:
            key = _key_of(layout, values)
            hash(key)
        except NO_SIGNATURE:
            return "an argument has no strides, or no hash" * any(map(is_ours, values)), ()
        state = next((each for each in self._states if each.snapshot.is_like(snapshot)), None)
        if state is None:
            state = _State(snapshot)
            self._states = [state, *self._states[: _STATES_KEPT - 1]]

        # A recording serves other sizes, and other floats, unless the function read them.
        outline = layout, _outline(values)
        floats = tuple(repr(each) for each in leaves if type(each) is float)
        keys = {
            (by_size, by_floats): (outline, key if by_size else None, floats if by_floats else None)
            for by_size in (False, True)
            for by_floats in (False, True)
        }
        found = next(
            (state.recordings[each] for each in keys.values() if each in state.recordings), None
        )
        if found is None:
            found = self._record(function, leaves, layout, state_tensors, snapshot)
            reads = (
                (True, False) if isinstance(found, str) else (found.reads_sizes, found.reads_floats)
            )
            state.make_room_for(found)
            state.recordings.put(keys[reads], found)
        snapshot.settle()
        state.snapshot = snapshot
        replay = found if isinstance(found, str) else _replay_of(found, values)
        if isinstance(found, str) or not found.reads_floats:
            state.keep(replay, layout, values)
        return replay, values

    def _record(
        self,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        layout: Any,
        state_tensors: list[Tensor],
        snapshot: Snapshot,
    ) -> Recording | str:
        tensors = [each for each in (*leaves, *state_tensors) if isinstance(each, Tensor)]
        if not any(
            map(
                is_ours,
                [each for each in leaves if isinstance(each, Tensor) and each.dim()] or tensors,
            )
        ):
            return ""

        def on_leaves(*stand_ins: Any) -> Any:
            if layout is None:
                return function(*stand_ins)
            args, kwargs = private_torch.unflatten(stand_ins, layout)
            result = function(*args, **kwargs)
            after, new_layout = private_torch.flatten((args, kwargs))
            if new_layout != layout or any(
                a is not b for a, b in zip(after, stand_ins, strict=True)
            ):
                raise Untraceable("it changes a list or a dictionary that it is given")
            return result

        try:
            _require_plain(function, tensors, snapshot)
            return record(on_leaves, leaves, state_tensors, snapshot, self._options)
        except Untraceable as obstacle:
            reason = str(obstacle)
        except Exception as error:
            if isinstance(error, DependsOnData) and not self._options.for_models:
                raise
            reason = f"tracing it raised {type(error).__name__}: {error}"
        if self._options.for_models:
            settings.debug(settings.LAUNCHES, f"{self._label} runs its own forward: {reason}")
        return reason


def _require_plain(
    function: Callable[..., Any], tensors: Sequence[Tensor], snapshot: Snapshot
) -> None:
    """A replay calls no module, so it would pass over hooks and patches."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS:
            raise Untraceable(f"a tensor is a {type(tensor).__name__}")
    for kind in snapshot.unwatchable:
        raise Untraceable(f"it may read a {kind.__name__}, whose changes we cannot see")
    root = getattr(function, "__self__", None)
    for module in (each for each in snapshot.modules if each is not root):
        if any(private_torch.hook_tables(module)) or any(private_torch.global_hook_tables()):
            raise Untraceable(f"its {type(module).__name__} has a hook")
        if "forward" in vars(module):
            raise Untraceable(f"the forward of its {type(module).__name__} has been replaced")


def _key_of(layout: Any, values: Sequence[Any]) -> tuple[Any, ...]:
    return layout, signature_of(values), _ties(values)


def _ties(values: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """Which of the tensors are one and the same. A trace cannot tell those apart."""
    firsts: dict[int, int] = {}
    pairs = (
        (firsts.setdefault(id(each), i), i)
        for i, each in enumerate(values)
        if isinstance(each, Tensor)
    )
    return tuple(pair for pair in pairs if pair[0] != pair[1])


def _outline(values: Sequence[Any]) -> tuple[Any, ...]:
    """The signature less the sizes."""
    described = [
        (type(each), each.dim(), each.dtype, each.device, each.requires_grad)
        if isinstance(each, Tensor)
        else signature_of([each])
        for each in values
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
