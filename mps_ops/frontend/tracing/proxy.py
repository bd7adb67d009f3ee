"""What a traced function holds in place of an object that is not known to be safe."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from mps_ops.frontend.tracing.guards import Guards, Source
from mps_ops.frontend.tracing.placeholders import Untraceable

if TYPE_CHECKING:
    from mps_ops.frontend.tracing.side_effects import SideEffects


class Referent(NamedTuple):
    value: Any
    source: Source


class World(Protocol):
    """The sandbox, as its proxies and their helpers see it."""

    guards: Guards
    effects: "SideEffects"
    referents: list[Referent]
    allows_effects: bool

    def wrap(self, value: Any, source: Source) -> Any: ...
    def wrap_constant(self, value: object) -> Any: ...
    def item(self, table: Any, source: Source, key: str) -> Any: ...
    def attribute(self, proxy: "Proxy", name: str) -> Any: ...
    def set_attribute(self, proxy: "Proxy", name: str, value: object) -> None: ...
    def special_method(self, proxy: "Proxy", name: str) -> Any: ...
    def call(self, proxy: "Proxy", args: Any, kwargs: Any) -> Any: ...


class Proxy:
    """An operator that this class lacks raises TypeError, which ends the trace as well."""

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

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _world_of(self).call(self, args, kwargs)


def is_proxy(value: object) -> bool:
    return type(value) is Proxy


def referent_of(proxy: Proxy) -> Referent:
    world, index = object.__getattribute__(proxy, "_place")
    referent: Referent = world.referents[index]
    return referent


def _world_of(proxy: Proxy) -> World:
    world: World = object.__getattribute__(proxy, "_place")[0]
    return world


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: _world_of(self).special_method(self, name)(*args)


for _name in "bool contains eq format getitem hash iter len ne repr reversed str".split():
    setattr(Proxy, f"__{_name}__", _forwarded(f"__{_name}__"))
