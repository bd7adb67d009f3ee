"""Traces a function once, and makes sure that the record tells the whole story."""

import operator
import random
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from mps_ops.fusion import tracer
from mps_ops.fusion.lowering.rules import Options
from mps_ops.fusion.placeholders import Number, Placeholder, Untraceable, is_number, tracing_threads
from mps_ops.fusion.script import Script
from mps_ops.fusion.state import Snapshot
from mps_ops.fusion.trees import leaves
from mps_ops.runtime import private_torch

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)


class Recording(NamedTuple):
    script: Script
    constants: list[Tensor]  # the script's last inputs
    rebuild: Callable[[Sequence[Any]], Any]  # from the script's outputs, what the function returns
    reads_sizes: bool
    reads_floats: bool
    changes_modes: bool


def record(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    state_tensors: Sequence[Tensor],
    snapshot: Snapshot,
    options: Options,
) -> Recording:
    """Raises Untraceable. For a model's modules, it does so at anything that is not fused."""
    recorder = tracer.Tracer(
        options, [*arguments, *state_tensors], allows_stock=not options.for_models
    )
    made: dict[int, Any] = {}  # so that `x is y` holds as it would
    stand_ins = [
        made.setdefault(
            id(each) if isinstance(each, Tensor) else ref.slot, recorder.placeholder_for(each, ref)
        )
        for each, ref in zip(arguments, recorder.inputs, strict=False)
    ]
    dice = random.getstate(), numpy.random.get_state()
    tracing_threads.add(threading.get_ident())
    try:
        with recorder:
            result = function(*stand_ins)
        recorder.note_modes()
        _require_no_effects(snapshot, dice, options)
        values, layout = private_torch.flatten(result)
        for value in values:
            if not isinstance(value, (Tensor, *_CONSTANTS)):
                raise Untraceable(f"it returns a {type(value).__name__}")
        if (
            options.for_models
            and sum(isinstance(each, Tensor) and each.requires_grad for each in values) > 1
        ):
            raise Untraceable("its results would share one node of autograd's graph")
    except BaseException:
        snapshot.restore()
        random.setstate(dice[0])
        numpy.random.set_state(dice[1])
        raise
    finally:
        tracing_threads.discard(threading.get_ident())

    places = [i for i, each in enumerate(values) if isinstance(each, Tensor) or is_number(each)]
    outputs = [recorder.ref_of(values[i]) for i in places]
    script = Script(recorder.inputs, recorder.calls, outputs, options)
    fixed = [None if i in places else each for i, each in enumerate(values)]

    def rebuild(found: Sequence[Any]) -> Any:
        filled = dict(zip(places, found, strict=True))
        return private_torch.unflatten(
            [filled.get(i, each) for i, each in enumerate(fixed)], layout
        )

    is_flat = (
        type(result) is tuple
        and len(result) == len(places)
        and all(isinstance(each, Tensor) for each in result)
    )
    shortcut = _first if isinstance(result, Tensor) else tuple if is_flat else rebuild
    flags = recorder.reads_sizes, recorder.reads_floats, recorder.changes_modes
    return Recording(script, recorder.constants, shortcut, *flags)


_first = operator.itemgetter(0)


def _require_no_effects(snapshot: Snapshot, dice: Any, options: Options) -> None:
    """A replay would leave them out. A fused function may keep a count of its own traces."""
    for value, is_a_modules in snapshot.changes():
        if is_a_modules or options.for_models or leaves((Placeholder, Number), value):
            raise Untraceable("it stores something outside itself")
    _, key, *rest = numpy.random.get_state()
    if random.getstate() != dice[0] or rest != list(dice[1][2:]) or (key != dice[1][1]).any():
        raise Untraceable("it draws random numbers in Python")
