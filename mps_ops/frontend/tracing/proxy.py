"""Defines the proxy that a traced function gets for an object that is not known to be safe."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeGuard

from mps_ops.frontend.tracing.guards import Guards, Source
from mps_ops.frontend.tracing.placeholders import Untraceable

if TYPE_CHECKING:
    from mps_ops.frontend.tracing.side_effects import SideEffects

Args = Sequence[object]
Kwargs = Mapping[str, object]


class Referent(NamedTuple):
    value: Any
    source: Source


class World(Protocol):
    """Declares the part of the sandbox that proxies and their helpers use."""

    guards: Guards
    effects: "SideEffects"
    referents: list[Referent]
    allows_effects: bool

    def wrap(self, value: object, source: Source) -> Any: ...
    def wrap_constant(self, value: object) -> object: ...
    def item(self, table: Mapping[str, object], source: Source, key: str) -> object: ...
    def attribute(self, proxy: "Proxy", name: str) -> object: ...
    def set_attribute(self, proxy: "Proxy", name: str, value: object) -> None: ...
    def special_method(self, proxy: "Proxy", name: str) -> Callable[..., object]: ...
    def call(self, proxy: "Proxy", args: Args, kwargs: Kwargs) -> object: ...


class Proxy:
    """Forwards each use to the sandbox. Other operators raise TypeError, which ends the trace."""

    __slots__ = ("_place",)

    def __init__(self, world: World, index: int) -> None:
        object.__setattr__(self, "_place", (world, index))

    def __getattribute__(self, name: str) -> Any:
        return _world_of(self).attribute(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        _world_of(self).set_attribute(self, name, value)

    def __delattr__(self, name: str) -> None:
        raise Untraceable(f"it deletes the attribute {name}")

    def __or__(self, other: object) -> tuple[object, object]:
        """Makes a union of classes, in the form that isinstance() takes."""
        if not isinstance(referent_of(self).value, type):
            raise Untraceable("it uses | on an object")
        return self, other

    __ror__ = __or__

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return _world_of(self).call(self, args, kwargs)


def is_proxy(value: object) -> TypeGuard[Proxy]:
    return type(value) is Proxy


def referent_of(proxy: Proxy) -> Referent:
    world, index = object.__getattribute__(proxy, "_place")
    referent: Referent = world.referents[index]
    return referent


def _world_of(proxy: Proxy) -> World:
    world: World = object.__getattribute__(proxy, "_place")[0]
    return world


def _forwarded(name: str) -> Callable[..., object]:
    return lambda self, *args: _world_of(self).special_method(self, name)(*args)


for _name in "bool contains eq format getitem hash iter len ne repr reversed str".split():
    setattr(Proxy, f"__{_name}__", _forwarded(f"__{_name}__"))
