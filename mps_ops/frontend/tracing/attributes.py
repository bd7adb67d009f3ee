"""Looks up a proxy's attributes by Python's rules, and guards each step."""

import enum
import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mps_ops.frontend.tracing import allowlist
from mps_ops.frontend.tracing.guards import MISSING
from mps_ops.frontend.tracing.placeholders import Untraceable
from mps_ops.frontend.tracing.proxy import Proxy, Referent, World, is_proxy, referent_of
from mps_ops.runtime import private_torch

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_USUAL_LOOKUPS = {
    id(kind.__getattribute__)
    for kind in (object, dict, tuple, types.ModuleType, types.SimpleNamespace)
}
_USUAL_SETTERS = {id(object.__setattr__), id(types.SimpleNamespace.__setattr__)}
_PROPERTIES = property, types.DynamicClassAttribute, type(vars(enum.Enum)["value"])
_SLOTS = types.MemberDescriptorType, type(Referent.value)  # the latter is a named tuple's field
_NAMES = "__name__", "__qualname__", "__module__"
_BY_IDENTITY: dict[int, Callable[..., object]] = {
    id(object.__eq__): lambda proxy, other: proxy is other or NotImplemented,
    id(object.__ne__): lambda proxy, other: not proxy == other,  # noqa: SIM201
    id(object.__hash__): id,
}


def read(world: World, proxy: Proxy, name: str) -> object:
    value = referent_of(proxy).value
    if name == "__class__":
        return world.wrap_constant(type(value))
    if isinstance(value, type):
        return _of_class(world, proxy, name)
    if isinstance(value, private_torch.OPERATOR_NAMESPACES):
        return _plain_getattr(world, proxy, name)
    try:
        return special_method(world, proxy, "__getattribute__")(name)
    except AttributeError:
        if type(value) is types.ModuleType:
            _refuse_if_lazy(world, proxy, name)
        if find(world, type(value).__mro__, "__getattr__").value is MISSING:
            raise
    return special_method(world, proxy, "__getattr__")(name)


def write(world: World, proxy: Proxy, name: str, new: object) -> None:
    """Writes to a copy of the object's __dict__. A custom __setattr__ is untraceable."""
    value, source = referent_of(proxy)
    setter, member = (find(world, type(value).__mro__, key).value for key in ("__setattr__", name))
    if not world.allows_effects or id(setter) not in _USUAL_SETTERS or _is_data_descriptor(member):
        raise Untraceable(f"it stores something outside itself, in the attribute {name}")
    world.wrap(vars(value), f"{source}.__dict__")[name] = new


def special_method(world: World, proxy: Proxy, name: str) -> Callable[..., object]:
    """Returns the bound method. It looks only in the class, as Python does for an operator."""
    kind = type(referent_of(proxy).value)
    member = find(world, kind.__mro__, name)
    if member.value is not MISSING:
        method: Callable[..., object] = bind(world, member, proxy)
        return method
    if name != "__bool__":
        raise Untraceable(f"it needs {name}, which a {kind.__name__} lacks")
    has_length = find(world, kind.__mro__, "__len__").value is not MISSING
    return lambda: not has_length or len(proxy) > 0


def find(world: World, classes: Sequence[type], name: str) -> Referent:
    """Returns the member of the first class that has it. The caller guards its value."""
    guards = world.guards
    key = guards.value(name)
    if not classes[0].__flags__ & _IMMUTABLE_TYPE:
        guards.require_identity(f"{guards.constant(classes[0])}.__mro__", classes[0].__mro__)
    for kind in classes:
        table = guards.members_of(kind)
        if name in vars(kind):
            member = vars(kind)[name]
            is_fixed = kind.__flags__ & _IMMUTABLE_TYPE
            return Referent(member, guards.constant(member) if is_fixed else f"{table}[{key}]")
        if not kind.__flags__ & _IMMUTABLE_TYPE:
            guards.require(f"{key} not in {table}")
    return Referent(MISSING, "MISSING")


def bind(world: World, member: Referent, proxy: Proxy, *, is_class: bool = False) -> Any:
    """Applies the descriptor protocol to a class's member, for an instance or for the class."""
    value, source = member
    kind = type(value)
    if not is_class and (native := _native_method(world, value)):
        world.guards.require_identity(source, value)
        return functools.partial(native, proxy)
    if kind is types.FunctionType or allowlist.is_query(value):
        function = world.wrap(value, source)
        return function if is_class else types.MethodType(function, proxy)
    if not hasattr(kind, "__get__"):
        return world.wrap(value, source)
    source = world.guards.require_identity(source, value)
    if kind in (staticmethod, classmethod):
        function = world.wrap(value.__func__, f"{source}.__func__")
        owner = proxy if is_class else read(world, proxy, "__class__")
        return function if kind is staticmethod else types.MethodType(function, owner)
    if kind in _PROPERTIES and not is_class:
        return world.wrap(value.fget, f"{source}.fget")(proxy)
    if kind in _SLOTS and not is_class:
        return _slot(world, referent_of(proxy), Referent(value, source))
    name = getattr(value, "__qualname__", kind.__name__)
    raise Untraceable(f"it uses {name}, which is not known to be pure")


def _native_method(world: World, member: object) -> Callable[..., object] | None:
    """Returns our own version of a method that is written in C, or would add too many guards."""
    if id(member) in _USUAL_LOOKUPS:
        return functools.partial(_of_instance, world)
    if member is torch.nn.Module.__getattr__:
        return functools.partial(_of_module, world)
    if member is private_torch.module_call:
        return functools.partial(_call_module, world)
    if member is dict.__getitem__ or member is dict.get:
        return functools.partial(_of_dict, world, member is dict.get)
    return _BY_IDENTITY.get(id(member))


def _of_dict(
    world: World, has_default: bool, proxy: Proxy, key: str, default: object = None
) -> object:
    """Reads an item of a dict subclass, such as a model's config."""
    table, source = referent_of(proxy)
    if allowlist.is_immutable(key):
        source = f"dict.get({source}, {world.guards.value(key)}, MISSING)"
        found = world.wrap(dict.get(table, key, MISSING), source)
        if found is not MISSING or has_default:
            return default if found is MISSING else found
    raise Untraceable(f"it asks a {type(table).__name__} for a key that it may lack")


def _is_data_descriptor(member: object) -> bool:
    return hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")


def _namespace(world: World, owner: Referent) -> Referent | None:
    try:
        table = object.__getattribute__(owner.value, "__dict__")
    except AttributeError:
        return None
    if type(owner.value) is types.ModuleType:  # Its __dict__ cannot be replaced.
        return Referent(table, world.guards.constant(table))
    is_usual = id(type(owner.value).__getattribute__) in _USUAL_LOOKUPS
    unusual = f"object.__getattribute__({owner.source}, '__dict__')"
    source = f"{owner.source}.__dict__" if is_usual else unusual
    return Referent(table, world.guards.require_type(source, type(table)))


def _of_instance(world: World, proxy: Proxy, name: str) -> object:
    owner = referent_of(proxy)
    namespace = _namespace(world, owner)
    if name == "__dict__" and namespace:
        return world.wrap(*namespace)
    member = find(world, type(owner.value).__mro__, name)
    if namespace and not _is_data_descriptor(member.value):
        found = world.item(*namespace, name)
        if found is not MISSING:
            if member.value is not MISSING:  # It must not become a data descriptor.
                world.guards.require_type(member.source, type(member.value))
            return found
    if member.value is MISSING:
        raise AttributeError(name)
    return bind(world, member, proxy)


def _plain_getattr(world: World, proxy: Proxy, name: str) -> object:
    """Reads an attribute whose lookup is known to be pure."""
    value, source = referent_of(proxy)
    found = getattr(value, name, MISSING)
    wrapped = world.wrap(found, f"getattr({source}, {world.guards.value(name)}, MISSING)")
    if found is MISSING:
        raise AttributeError(name)
    return wrapped


def _of_class(world: World, proxy: Proxy, name: str) -> object:
    kind = referent_of(proxy).value
    if name in _NAMES or (isinstance(kind, enum.EnumMeta) and name in kind.__members__):
        return _plain_getattr(world, proxy, name)
    if issubclass(kind, torch.autograd.Function):
        raise Untraceable("it calls an autograd.Function")
    member = find(world, kind.__mro__, name)
    metaclass: Any = type(kind)
    metaclass_intervenes = metaclass.__getattribute__ is not type.__getattribute__ or (
        _is_data_descriptor(find(world, metaclass.__mro__, name).value)
    )
    if member.value is MISSING or metaclass_intervenes:
        raise Untraceable(f"it asks the class {kind.__name__} for {name}")
    if id(member.value) in _USUAL_LOOKUPS:
        return _native_method(world, member.value)
    return bind(world, member, proxy, is_class=True)


def _slot(world: World, owner: Referent, member: Referent) -> object:
    slot, source = member
    try:
        value = slot.__get__(owner.value)
    except AttributeError:
        raise Untraceable(f"it reads the empty slot {slot.__name__}") from None
    return world.wrap(value, f"{source}.__get__({owner.source})")


def _refuse_if_lazy(world: World, module: Proxy, name: str) -> None:
    namespace = _namespace(world, referent_of(module))
    if namespace and "__getattr__" in namespace.value:
        raise Untraceable(f"it reads {name}, which {namespace.value['__name__']} finds on demand")


def _table(world: World, module: Proxy, name: str) -> Referent:
    namespace = _namespace(world, referent_of(module))
    assert namespace
    return Referent(namespace.value[name], f"{namespace.source}[{world.guards.value(name)}]")


def _of_module(world: World, module: Proxy, name: str) -> object:
    """Replaces nn.Module.__getattr__, which would guard every member of the module if traced."""
    for table_name in private_torch.MEMBER_TABLES:
        table, source = _table(world, module, table_name)
        if type(table) is not dict:
            raise Untraceable(f"a module's {table_name} is a {type(table).__name__}")
        found = world.item(table, world.guards.require_type(source, dict), name)
        if found is not MISSING:
            return found
    raise AttributeError(name)


def _call_module(world: World, module: Proxy, /, *args: object, **kwargs: object) -> object:
    """Replaces nn.Module.__call__. The module must have no hooks, and must not be compiled."""
    name = type(referent_of(module).value).__name__
    tables = [_table(world, module, table) for table in private_torch.HOOK_TABLES]
    everywhere = world.guards.constant(private_torch.GLOBAL_HOOKS)
    for table in private_torch.GLOBAL_HOOK_TABLES:
        source = f"{everywhere}[{world.guards.value(table)}]"
        tables.append(Referent(private_torch.GLOBAL_HOOKS[table], source))
    for table, source in tables:
        world.guards.require(source if table else f"not {source}")
        if table:
            raise Untraceable(f"its {name} has a hook")
    compiled, inner = operator.attrgetter(*private_torch.MODULE_CALL_STEPS)(module)
    is_usual = type(inner) is types.MethodType and is_proxy(inner.__func__)
    if compiled is not None or not is_usual:
        raise Untraceable(f"its {name} is compiled, or has a __call__ of its own")
    if referent_of(inner.__func__).value is not private_torch.module_inner_call:
        raise Untraceable(f"its {name} has a __call__ of its own")
    return module.forward(*args, **kwargs)
