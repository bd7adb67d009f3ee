"""Replaces the builtins with which a traced function could tell a proxy from its object."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from mps_ops.frontend.tracing import allowlist, attributes
from mps_ops.frontend.tracing.guards import MISSING
from mps_ops.frontend.tracing.placeholders import Placeholder, Untraceable, is_number, state_of
from mps_ops.frontend.tracing.proxy import Args, Kwargs, Proxy, World, is_proxy, referent_of
from mps_ops.frontend.tracing.side_effects import Counter


def builtins_for(world: World) -> dict[str, object]:
    """Returns the builtins that Python calls implicitly, or that need their caller's frame."""

    def new_super(*args: Proxy) -> "_Super":
        frame = sys._getframe(1)
        names = "__class__", frame.f_code.co_varnames[0]
        return _Super(world, *(args or (frame.f_locals[name] for name in names)))

    return {"super": new_super, "__import__": functools.partial(_import, world)}


def handler_for(function: object) -> Callable[..., object] | None:
    return _HANDLERS.get(id(function))


def queue_message(world: World, send: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
    """Defers a print or a log line until the trace succeeds, so that it appears only once."""

    def real(value: object) -> object:
        if is_proxy(value):
            return referent_of(value).value
        if is_number(value):
            return state_of(value).value
        is_kept = allowlist.is_immutable(value) or allowlist.is_pure(value)
        return value if is_kept else str(value)

    named = {name: real(value) for name, value in kwargs.items()}
    world.effects.add_message(functools.partial(send, *map(real, args), **named))


class _Super:
    def __init__(self, world: World, start: Proxy, instance: Proxy) -> None:
        self.parts = world, referent_of(start).value, instance

    def __getattribute__(self, name: str) -> object:
        world, start, instance = object.__getattribute__(self, "parts")
        classes = type(referent_of(instance).value).__mro__
        member = attributes.find(world, classes[classes.index(start) + 1 :], name)
        if member.value is MISSING:
            raise AttributeError(name)
        return attributes.bind(world, member, instance)


def _import(
    world: World, name: str, scope: object, local: object, names: object, level: int
) -> object:
    if level or name not in sys.modules:
        raise Untraceable(f"it imports {name}")
    module = name if names else name.partition(".")[0]
    return world.item(sys.modules, world.guards.constant(sys.modules), module)


def _real_type(value: object) -> type:
    if type(value) is Counter:
        raise Untraceable("it reads its counter")
    if is_proxy(value):
        return type(referent_of(value).value)
    if type(value) is Placeholder:
        return state_of(value).kind
    return float if is_number(value) else type(value)


def _real_classes(classes: object) -> Any:
    if type(classes) is tuple:
        return tuple(map(_real_classes, classes))
    real = _unwrapped(classes)
    check = type(real).__instancecheck__ if isinstance(real, type) else None
    is_custom = isinstance(check, types.FunctionType) and check.__module__ != "abc"
    if is_custom and real is not torch.nn.Parameter:
        raise Untraceable(f"{real.__name__} decides for itself what its instances are")
    return real


def _unwrapped(value: object) -> Any:
    return referent_of(value).value if is_proxy(value) else value


_HANDLERS: dict[int, Callable[..., object]] = {
    id(type): lambda world, value: world.wrap_constant(_real_type(value)),
    id(isinstance): lambda world, value, kinds: issubclass(_real_type(value), _real_classes(kinds)),
    id(issubclass): lambda world, *kinds: issubclass(*_real_classes(kinds)),
    id(callable): lambda world, value: callable(_unwrapped(value)),
}
