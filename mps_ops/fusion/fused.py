"""Calls a function through its recordings. It finds the right one, or makes it."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mps_ops.fusion import tracer
from mps_ops.fusion.calls import is_ours
from mps_ops.fusion.lowering.rules import Options
from mps_ops.fusion.placeholders import DependsOnData, Untraceable
from mps_ops.fusion.recording import Recording, record
from mps_ops.fusion.region import PLAIN_TENSORS, SIGNATURES_KEPT, signature_of
from mps_ops.fusion.state import Snapshot
from mps_ops.runtime import private_torch, settings, tracing
from mps_ops.runtime.bounded import Bounded

_STATES_KEPT = 4  # training and eval, say
_SIMPLE = {*PLAIN_TENSORS, float, int, bool, str, type(None), torch.dtype, torch.device}

Replay = Callable[[Sequence[Any]], Any]


class _State:
    """All that is known of the function for one state of Python."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.replays: Bounded[Any, Replay | str] = Bounded(SIGNATURES_KEPT)  # or why there is none
        self.recordings: Bounded[Any, Recording | str] = Bounded(SIGNATURES_KEPT)


class Recordings:
    """Of one function, or of one module's forward. It holds neither, so that they can be freed."""

    def __init__(self, label: str, options: Options) -> None:
        self._label, self._options = label, options
        self._states: list[_State] = []
        self._lock = threading.RLock()

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if (tracer.threads and tracer.is_tracing()) or private_torch.jit_is_tracing():
            return function(*args, **kwargs)
        leaves: Sequence[Any] = args
        layout = None
        if kwargs or not _SIMPLE.issuperset(map(type, args)):
            leaves, layout = private_torch.flatten((args, kwargs))
        replay = self._find(function, leaves, layout)
        if not isinstance(replay, str):
            return replay()
        result = function(*args, **kwargs)  # first, so that bad arguments get stock's own error
        if replay and not self._options.for_models:
            tracing.report_fallback(self._label, replay)
        return result

    def _find(
        self, function: Callable[..., Any], leaves: Sequence[Any], layout: Any
    ) -> Callable[[], Any] | str:
        """Or why the function itself must run. That is "" if it is no fallback."""
        if private_torch.transform_is_active():
            return "torch.func or forward-mode AD is active" * any(map(is_ours, leaves))
        for state in self._states:
            if state.snapshot.holds():
                values = [*leaves, *[fetch() for fetch in state.snapshot.fetchers]]
                try:
                    replay = state.replays.get((layout, signature_of(values)))
                except (TypeError, RuntimeError):
                    return "an argument has no strides, or no hash" * any(map(is_ours, values))
                if replay is not None:
                    return replay if isinstance(replay, str) else functools.partial(replay, values)
        with self._lock:
            return self._make(function, leaves, layout)

    def _make(
        self, function: Callable[..., Any], leaves: Sequence[Any], layout: Any
    ) -> Callable[[], Any] | str:
        objects = [
            each for each in leaves if type(each) not in _SIMPLE and not isinstance(each, Tensor)
        ]
        if objects and self._options.for_models:
            return f"it is given a {type(objects[0]).__name__}"
        snapshot = Snapshot([function, *objects])
        state_tensors = [fetch() for fetch in snapshot.fetchers]
        values = [*leaves, *state_tensors]
        try:
            key = layout, signature_of(values)
            hash(key)
        except (TypeError, RuntimeError):
            return "an argument has no strides, or no hash" * any(map(is_ours, values))
        state = next((each for each in self._states if each.snapshot.is_like(snapshot)), None)
        if state is None:
            state = _State(snapshot)
            self._states = [state, *self._states[: _STATES_KEPT - 1]]

        outline = layout, _outline(values)
        floats = tuple(repr(each) for each in leaves if type(each) is float)
        keys = [(outline, sizes, numbers) for numbers in (None, floats) for sizes in (None, key)]
        recording = next(
            (state.recordings[each] for each in keys if each in state.recordings), None
        )
        if recording is None:
            recording = self._record(function, leaves, layout, state_tensors, snapshot)
            is_general = isinstance(recording, Recording)
            state.recordings.put(
                keys[
                    2 * (is_general and recording.reads_floats)
                    + (not is_general or recording.reads_sizes)
                ],
                recording,
            )
        snapshot.settle()
        state.snapshot = snapshot
        replay = recording if isinstance(recording, str) else _replay_of(recording, values)
        if isinstance(recording, str) or not recording.reads_floats:
            state.replays.put(key, replay)
        return replay if isinstance(replay, str) else functools.partial(replay, values)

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
    root = getattr(function, "__self__", None)
    for module in (each for each in snapshot.modules if each is not root):
        if any(private_torch.hook_tables(module)) or any(private_torch.global_hook_tables()):
            raise Untraceable(f"its {type(module).__name__} has a hook")
        if "forward" in vars(module):
            raise Untraceable(f"the forward of its {type(module).__name__} has been replaced")


def _outline(values: Sequence[Any]) -> tuple[Any, ...]:
    """The signature less the sizes; and which of the tensors are one and the same."""
    firsts: dict[int, int] = {}
    described = [
        (
            type(each),
            each.dim(),
            each.dtype,
            each.device,
            each.requires_grad,
            firsts.setdefault(id(each), place),
        )
        if isinstance(each, Tensor)
        else signature_of([each])
        for place, each in enumerate(values)
    ]
    return signature_of(()), *described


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
