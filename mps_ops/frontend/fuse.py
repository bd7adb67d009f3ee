"""Implements mps_ops.fuse, and the subclasses that run a module's forward fused."""

import functools
import types
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch.utils.weak import WeakIdKeyDictionary

from mps_ops.compiler.lowering.rules import Options
from mps_ops.frontend.recordings import Recordings
from mps_ops.frontend.tracing.placeholders import is_tracing

Fusable = TypeVar("Fusable", bound=Callable[..., object])

_CONVERTED = Options(prefer_aten_until_tuned=True, save_matmuls=True, require_full_fusion=True)

ORIGINAL_CLASSES: dict[type, type[torch.nn.Module]] = {}  # keyed by the fused subclass
_classes: dict[tuple[type, bool], type[torch.nn.Module]] = {}


def fuse(function: Fusable) -> Fusable:
    """Makes a function or a module of ordinary PyTorch run as the fewest kernels, on mps.

    For a module, the result is a twin that shares all of its state. The original stays as it was.
    """
    if isinstance(function, torch.nn.Module):
        original = ORIGINAL_CLASSES.get(type(function), type(function))
        twin = object.__new__(fused_class(original, is_converted=False))
        object.__setattr__(twin, "__dict__", vars(function))
        return cast(Fusable, twin)
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"fuse takes a function or a torch.nn.Module, not {function!r}")
    return fuse_function(function, Options())


def fuse_function(function: Fusable, options: Options) -> Fusable:
    label = getattr(function, "__name__", "fuse")
    recordings = Recordings(label, options)
    # A fused method keeps recordings for each module. Their guards keep no module alive.
    by_module = WeakIdKeyDictionary()

    @functools.wraps(function)
    def fused(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or is_tracing():
            return function(*args, **kwargs)
        if not args or not isinstance(args[0], torch.nn.Module):
            return recordings.call((function,), args, kwargs)
        if (own := by_module.get(args[0])) is None:
            own = by_module[args[0]] = Recordings(label, options)
        return own.call((function, args[0]), args[1:], kwargs)

    return cast(Fusable, fused)


def recordings_attribute(is_converted: bool) -> str:
    return "_mps_ops_converted" if is_converted else "_mps_ops_fused"


def fused_class(original: type[torch.nn.Module], *, is_converted: bool) -> type[torch.nn.Module]:
    if (original, is_converted) not in _classes:
        _classes[original, is_converted] = _new_class(original, is_converted)
    return _classes[original, is_converted]


def _new_class(original: type[torch.nn.Module], is_converted: bool) -> type[torch.nn.Module]:
    """Returns a subclass with the same name, whose forward runs fused."""
    attribute = recordings_attribute(is_converted)

    def forward(self: torch.nn.Module, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or is_tracing():
            return original.forward(self, *args, **kwargs)
        state = vars(self)
        recordings = state.get(attribute)
        if recordings is None or recordings.owner != id(state):  # a shallow copy needs its own
            recordings = state[attribute] = Recordings(
                original.__name__, _CONVERTED if is_converted else Options(), id(state)
            )
        return recordings.call((original.forward, self), args, kwargs)

    # Dynamo keeps its graphs, and its limit on them, for each code object.
    forward.__code__ = forward.__code__.replace()
    functools.update_wrapper(forward, original.forward, updated=())

    def reduce(self: torch.nn.Module, protocol: int) -> tuple[object, ...]:
        return new_fused_module, (original, is_converted), self.__getstate__()

    members: dict[str, object] = {"forward": forward, "__reduce_ex__": reduce}
    if becomes := getattr(original, "cls_to_become", None):  # a lazy module, at its first call
        members["cls_to_become"] = fused_class(becomes, is_converted=is_converted)
    return namesake(original, members)


def namesake(original: type[torch.nn.Module], members: dict[str, object]) -> type[torch.nn.Module]:
    """Returns a subclass that goes by its original's name, and that `revert` knows."""
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    metaclass: type = type(original)
    made = types.new_class(
        original.__name__,
        (original,),
        {"metaclass": _forwarding_metaclass(metaclass)},
        exec_body=lambda body: body.update(names | members),
    )
    ORIGINAL_CLASSES[made] = original
    return made


@functools.cache
def _forwarding_metaclass(base: type) -> type:
    """Returns a metaclass with which `type(self).calls += 1` updates the user's own class."""

    def set_attribute(cls: type, name: str, value: object) -> None:
        is_users = cls in ORIGINAL_CLASSES and name not in vars(cls)
        type.__setattr__(ORIGINAL_CLASSES[cls] if is_users else cls, name, value)

    return type(base.__name__, (base,), {"__setattr__": set_attribute})


def new_fused_module(original: type[torch.nn.Module], is_converted: bool) -> torch.nn.Module:
    """Returns an empty module to unpickle. Pickles rely on this public path and signature."""
    return object.__new__(fused_class(original, is_converted=is_converted))


new_fused_module.__module__ = "mps_ops.nn"
new_fused_module.__name__ = new_fused_module.__qualname__ = "_new_fused_module"
