"""Records a module's own forward on a copy that holds placeholders, and replays that.

Unlike `fuse`, it does not watch what the code reads. It takes the forward to depend only on its
arguments and on the module, as transformers' do, and checks those. That is quick enough to do for
a whole model at every token.
"""

import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mps_ops.compiler.lowering.rules import Options
from mps_ops.compiler.trees import leaves
from mps_ops.frontend.calls import Call, Role, is_ours
from mps_ops.frontend.region import NO_SIGNATURE, SIGNATURES_KEPT, signature_of
from mps_ops.frontend.script import Script
from mps_ops.frontend.tracing import tracer
from mps_ops.frontend.tracing.placeholders import Untraceable, state_of, tracing_threads
from mps_ops.hf.trees import Flattener, Layout, rebuilt
from mps_ops.runtime import private_torch, settings
from mps_ops.runtime.bounded import Bounded
from mps_ops.runtime.causes import Cause

STATE_ATTRIBUTE = "_mps_ops_state"
_MOST_MISSES_IN_A_ROW = 3
_OPTIONS = Options(prefer_aten_until_tuned=True, save_matmuls=True)

# It takes the module's copy, and placeholders for the other tensors. It returns what the forward
# gave, with the objects in that which go by name.
Traced = Callable[[Any, Sequence[Tensor]], tuple[object, Mapping[str, object]]]


class Recording(NamedTuple):
    script: Script
    constants: list[Tensor]
    result: Layout

    def replay(self, tensors: Sequence[Tensor], named: Mapping[str, object]) -> Any:
        modes = tracer.modes()
        try:
            return rebuilt(self.result, self.script.run([*tensors, *self.constants]), named)
        finally:
            tracer.set_modes(*modes)


class Arguments(NamedTuple):
    layout: Layout
    tensors: list[Tensor]  # those in the layout, and then the cache's
    form: object  # all but the tensors' layouts that a recording depends on
    signature: object

    @classmethod
    def of(
        cls, values: object, cache: object, of_cache: list[Tensor], form: object
    ) -> "Arguments | None":
        """Returns None if there is an object among them that the forward may read or change."""
        flat = Flattener({} if cache is None else {id(cache): "cache"})
        try:
            layout, signature = flat(values), signature_of(flat.tensors)
        except (Untraceable, *NO_SIGNATURE):
            return None
        if flat.opaque or flat.objects:
            return None
        return cls(layout, [*flat.tensors, *of_cache], (layout, form), signature)


class HiddenIndex:
    """Stands for a `layer_idx`. If a trace can do without its value, equal layers share it."""

    def __hash__(self) -> int:
        raise Untraceable("it reads its layer_idx")

    __eq__ = __bool__ = __index__ = __repr__ = lambda self, *_: hash(self)  # type: ignore[assignment]


INDEX = HiddenIndex()
Recordings = Bounded[object, Recording | None]  # None where a trace has failed

_by_layout: weakref.WeakValueDictionary[object, Recordings] = weakref.WeakValueDictionary()


class State:
    """Holds a module's tensors and layout for as long as nothing in it changes."""

    def __init__(self, module: torch.nn.Module, hides_index: bool) -> None:
        self._label, self._hides_index = type(module).__name__, hides_index
        self._flat = flat = Flattener(hides_index=hides_index)
        self.recordings: Recordings | None = None
        try:
            self._layout = flat(module)
        except Untraceable as why:
            self._explain(why)
        else:
            key = self._layout, signature_of(flat.tensors)[1:]
            if any(map(is_ours, flat.tensors)):
                self.recordings = _by_layout.setdefault(key, Bounded(SIGNATURES_KEPT))
        self.tensors, self.indices = flat.tensors, flat.indices
        self._misses: list[object] = []  # the keys of the last calls that had no recording
        self._is_like = private_torch.likeness_check(flat.tensors)
        self._owner = id(module)
        self._seen: list[object] = []
        flat.objects[:1] = []  # The module holds this, and is of our class for as long as it does.

    @classmethod
    def of(cls, module: torch.nn.Module, hides_index: bool = False) -> "State":
        state: State | None = vars(module).get(STATE_ATTRIBUTE)
        if state is None or state._owner != id(module) or not state._is_current():
            state = vars(module)[STATE_ATTRIBUTE] = cls(module, hides_index)
            state._seen = state._snapshot()
        return state

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def _snapshot(self) -> Any:
        flat = self._flat
        return [*itertools.chain.from_iterable(flat.containers), *map(type, flat.objects)]

    def _is_current(self) -> bool:
        now, is_like = self._snapshot(), self._is_like
        is_same = len(now) == len(self._seen) and all(map(operator.is_, now, self._seen))
        return is_same and is_like is not None and is_like(*self.tensors)

    def recording(
        self, call: Arguments, traced: Traced, index: object = None, *, is_token: bool
    ) -> Recording | None:
        """Returns None if the forward must run as it is written."""
        assert self.recordings is not None
        outline = call.form, None if index is INDEX else (index,)
        key = outline, call.signature
        if recording := self.recordings.get(key):
            self._misses.clear()
            return recording
        if outline in self.recordings:  # A trace that has failed would at any other size.
            return None
        # An argument may grow with each token, as ALiBi's does, and a trace costs many tokens.
        is_growing = is_token and len(self._misses) >= _MOST_MISSES_IN_A_ROW
        is_new = key not in self._misses
        self._misses = [*self._misses, key][-_MOST_MISSES_IN_A_ROW:]
        if is_growing and is_new:
            return None
        recording = self._record(traced, call.tensors, index)
        return self.recordings.put(key if recording else outline, recording)

    def _record(self, traced: Traced, tensors: Sequence[Tensor], index: object) -> Recording | None:
        recorder = _Recorder(_OPTIONS, [*self.tensors, *tensors])
        modes = tracer.modes()
        tracing_threads.add(threading.get_ident())
        try:
            with recorder:
                given: Any = recorder.arguments()
                module = rebuilt(self._layout, given, {"index": index})
                result, named = traced(module, given[len(self.tensors) :])
            recorder.note_modes()
            after = Flattener(hides_index=self._hides_index)
            if after(module) != self._layout or not all(map(operator.is_, after.tensors, given)):
                raise Untraceable("it stores something in the module")
            return recorder.finished(result, named)
        except (Untraceable, Exception) as why:  # The eager run then raises any real error.
            self._explain(why)
            return None
        finally:
            tracing_threads.discard(threading.get_ident())
            tracer.set_modes(*modes)
            recorder.close()

    def _explain(self, why: BaseException) -> None:
        settings.debug(settings.LAUNCHES, f"{self._label} was not recorded: {why}")


class _Recorder(tracer.Tracer):
    watches_attributes = False  # transformers probes tensors for those of other libraries

    def __init__(self, options: Options, leaves: Sequence[object]) -> None:
        super().__init__(options, leaves)
        self.layer_starts = [0]

    def finished(self, result: object, named: Mapping[str, object]) -> Recording:
        flat = Flattener({id(value): name for name, value in named.items()})
        layout = flat(result)
        if flat.opaque or flat.objects:
            raise Untraceable("it returns an object that we cannot make again")
        outputs = list(map(self.ref_of, flat.tensors))
        calls = list(map(_without_report, self.calls))
        for start in self.layer_starts:
            later = (i for i in range(start, len(calls)) if calls[i].role is Role.FUSABLE)
            for first in itertools.islice(later, 1):
                calls[first] = calls[first]._replace(starts_a_layer=True)
        return Recording(Script(self.inputs, calls, outputs, _OPTIONS), self.constants, layout)


def _without_report(call: Call) -> Call:
    """As in the backend, a call that was never ours is no fallback."""
    return call if call.cause is Cause.INTERNAL_ERROR else call._replace(reason=None)


def mark_layer(values: object) -> None:
    """Ends a region here, so that equal layers are equal regions, and are planned once."""
    for tensor in leaves(Tensor, values)[:1]:
        recorder = getattr(state_of(tensor), "tracer", None)
        if isinstance(recorder, _Recorder):
            recorder.layer_starts.append(len(recorder.calls))


def may_replay() -> bool:
    global_hooks = map(private_torch.GLOBAL_HOOKS.get, private_torch.GLOBAL_HOOK_TABLES)
    return not (
        private_torch.jit_is_tracing()
        or private_torch.modes_intervene()
        or private_torch.transform_is_active()
        or any(global_hooks)
    )
