"""Replays a straight line of calls on numbered slots, all from one Python frame.

Our plans and most of PyTorch's functions are builtins, so a whole graph then enters no Python.
"""

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mps_ops.runtime import private_torch, stock_kernels
from mps_ops.runtime.causes import Cause

Values = Sequence[Any]
Getter = Callable[[Values], Values]

# A Site holds its choice only while each of these gives the same.
MODE_READERS: list[Callable[[], object]] = [
    torch.is_grad_enabled,
    torch.get_default_dtype,
    functools.partial(torch.is_autocast_enabled, "mps"),
    functools.partial(torch.get_autocast_dtype, "mps"),
    *private_torch.TRANSFORM_READERS,
]

_COMPARABLE = (int, bool, str, type(None), torch.dtype, torch.device, torch.Size)
_call = methodcaller("__call__")


@dataclass(frozen=True)
class Slot:
    index: int


def getter(indices: Sequence[int]) -> Getter:
    """Returns a builtin that takes these items of a sequence, as a sequence."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class _Thunk(NamedTuple):
    function: Any  # None only gathers its arguments
    read: Getter
    names: Sequence[str]  # of the last arguments, which go by keyword
    target: int | slice
    dead: list[int]  # the slots that nothing reads after it
    cause: Cause


class Thunks:
    """Add the calls, name the results with finish(), and then call it on its arguments."""

    def __init__(self, argument_count: int) -> None:
        self.arguments = [Slot(index) for index in range(argument_count)]
        # Set this if a call writes to a tensor. It is then right only if none shares its memory.
        self.writes = False
        self._initial: list[object] = []  # the slots after the arguments
        self._thunks: list[_Thunk] = []
        self._last_uses: dict[int, _Thunk] = {}
        self._results = getter(())

    def call(
        self,
        function: object,
        *args: object,
        kwargs: dict[str, object] | None = None,
        cause: Cause = Cause.UNSUPPORTED,
    ) -> Slot:
        """Adds a call, whose arguments are constants, slots, and containers of both."""
        named, result = kwargs or {}, self._new_slot(None)
        self._add(function, [*args, *named.values()], list(named), result.index, cause)
        self._last_uses[result.index] = self._thunks[-1]
        return result

    def call_many(self, count: int, function: object, *args: object) -> list[Slot]:
        """Adds a call that returns exactly `count` results."""
        first = len(self.arguments) + len(self._initial)
        results = [self._new_slot(None) for _ in range(count)]
        self._add(function, args, (), slice(first, first + count), Cause.UNSUPPORTED)
        self._last_uses.update((slot.index, self._thunks[-1]) for slot in results)
        return results

    def finish(self, results: Sequence[object]) -> "Thunks":
        indices = [self._slot_of(result).index for result in results]
        self._results = getter(indices)
        for index in self._last_uses.keys() - indices:
            self._last_uses[index].dead.append(index)
        return self

    def _add(
        self,
        function: object,
        args: Sequence[object],
        names: Sequence[str],
        target: int | slice,
        cause: Cause,
    ) -> None:
        reads = [self._slot_of(argument).index for argument in args]
        self._thunks.append(_Thunk(function, getter(reads), names, target, [], cause))
        made = (index for index in reads if index in self._last_uses)
        self._last_uses.update(dict.fromkeys(made, self._thunks[-1]))

    def _new_slot(self, value: object) -> Slot:
        self._initial.append(value)
        return Slot(len(self.arguments) + len(self._initial) - 1)

    def _slot_of(self, value: object) -> Slot:
        if isinstance(value, Slot):
            return value
        if not _must_be_built(value):
            return self._new_slot(value)
        if isinstance(value, slice):
            return self.call(slice, value.start, value.stop, value.step)
        if isinstance(value, dict):
            return self.call(dict, tuple(value.items()))
        assert isinstance(value, tuple | list)
        items = self.call(None, *value)
        return items if type(value) is tuple and len(value) > 1 else self.call(type(value), items)

    def __call__(self, values: Values) -> Values:
        slots = [*values, *self._initial]
        for function, read, names, target, dead, cause in self._thunks:
            args = read(slots)
            if function is None:
                slots[target] = args
            elif type(function) is Site:
                # This repeats the loop, since a call of `chosen` would be a frame for each site.
                chosen, context, take_tensors, is_like, take_others = function.latest
                tensors = take_tensors(args) if context[0] == [*map(type, args)] else None
                if (
                    tensors is None
                    or context[1:] != (take_others(args), [*map(_call, MODE_READERS)])
                    or not is_like(*tensors)
                    or (chosen.writes and len({*map(_storage_id, tensors)}) < len(tensors))
                ):
                    chosen = function.choose(args)
                own = [*args, *chosen._initial]
                for inner, read, _, place, _, _ in chosen._thunks:
                    own[place] = read(own) if inner is None else inner(*read(own))
                slots[target] = chosen._results(own)
                del own, tensors
            else:
                if stock_kernels.open_lists:
                    function = stock_kernels.caused_by(cause)(function)
                if names:
                    count = len(args) - len(names)
                    named = dict(zip(names, args[count:], strict=True))
                    slots[target] = function(*args[:count], **named)
                    del named
                else:
                    slots[target] = function(*args)
            for index in dead:
                slots[index] = None
        return self._results(slots)


_storage_id = private_torch.storage_id


def _must_be_built(value: object) -> bool:
    """Says whether it holds a slot, or is a container that its receiver could change."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple):
        return any(map(_must_be_built, value))
    return isinstance(value, Slot | list | dict)


class _Choice(NamedTuple):
    thunks: Thunks
    context: tuple[Any, ...]  # the arguments' types, the values that count, and the modes
    take_tensors: Getter = getter(())
    is_like: Callable[..., bool] = bool
    take_others: Getter = getter(())


class Site:
    """Stands for thunks that depend on their arguments' layouts, and remembers its last choice.

    `thunks_for` returns thunks with no Site or keyword, and whether they suit all like arguments.
    The values of floats, and of the arguments in `free`, make no difference.
    """

    def __init__(
        self, thunks_for: Callable[[Values], tuple[Thunks, bool]], free: Container[int] = ()
    ) -> None:
        self._thunks_for, self._free = thunks_for, free
        self.latest = _Choice(Thunks(0), (None,))

    def choose(self, args: Values) -> Thunks:
        thunks, is_lasting = self._thunks_for(args)
        tensors, others = [], []
        for place, value in enumerate(args):
            if isinstance(value, Tensor):
                tensors.append(place)
            elif type(value) is not float and place not in self._free:
                others.append(place)
                is_lasting &= type(value) in _COMPARABLE
        take_tensors, take_others = getter(tensors), getter(others)
        if is_lasting and (is_like := private_torch.likeness_check(take_tensors(args))):
            context = [*map(type, args)], take_others(args), [*map(_call, MODE_READERS)]
            self.latest = _Choice(thunks, context, take_tensors, is_like, take_others)
        return thunks
