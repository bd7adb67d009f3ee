"""The Python state that a traced function may have read. If that changes, it is traced again."""

import collections
import functools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from mps_ops.runtime import private_torch

_DEEPEST = 3  # containers and plain objects, inside one another
_LONGEST = 256  # a longer container is data, not settings
_CONTAINERS = (dict, list, set, collections.deque)
_UNWATCHABLE = (
    numpy.ndarray,
    numpy.random.Generator,
    numpy.random.RandomState,
    random.Random,
    Iterator,
)
_LIBRARIES = {"torch", "mps_ops", "numpy", *sys.stdlib_module_names}

_Access = tuple[Callable[[], Any], Callable[[Any], None]]


class _AnyTensor:
    """Which tensor it is does not matter: it is fetched afresh for each call."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor)


class _Variable(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]
    original: Any


class Change(NamedTuple):
    value: Any  # a container's contents, or what a variable now holds
    is_a_modules: bool


class Snapshot:
    """Of modules and their classes, closures and the globals that a function names."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.modules: list[torch.nn.Module] = []
        self.fetchers: list[Callable[[], Tensor]] = []
        self.unwatchable: list[type] = []
        self._containers: list[Any] = []
        self._variables: list[_Variable] = []
        self._classes: dict[int, type] = {}  # by the id of the view of its attributes
        self._seen: dict[int, object] = {}
        for root in roots:
            self._visit(root, 0, is_root=True)
        if self.modules:
            self._containers += private_torch.global_hook_tables()
        self._sequences = [
            each
            for each in self.modules
            if isinstance(each, torch.nn.Sequential | torch.nn.ModuleList)
        ]
        self._originals = [each.copy() for each in self._containers]
        self._remember()

    def holds(self) -> bool:
        try:
            for read, expected in self._values:
                if read() is not expected and not (
                    expected is Tensor and isinstance(read(), Tensor)
                ):
                    return False
            # One loop, in C.
            return self._patterns == self._containers and (
                not self.modules or self._structure == self._read_structure()
            )
        except (
            AttributeError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ):  # gone, or an array
            return False

    def is_like(self, other: "Snapshot") -> bool:
        """Whether it still holds, and watches the very same things."""
        return self._identities() == other._identities() and self.holds()

    def changes(self) -> Iterator[Change]:
        """Since it was taken."""
        tables = (
            each
            for module in self.modules
            for each in (vars(module), *private_torch.member_tables(module))
        )
        of_modules = set(map(id, tables))
        for container, _ in self._changed_containers():
            yield Change(_contents(container), id(container) in of_modules)
        for read, _, original in self._variables:
            if read() is not original:
                yield Change(read(), False)

    def restore(self) -> None:
        for container, original in list(self._changed_containers()):
            if owner := self._classes.get(id(container)):
                for name in container.keys() - original.keys():
                    delattr(owner, name)
                for name in (
                    name for name, value in original.items() if container.get(name) is not value
                ):
                    setattr(owner, name, original[name])
            else:
                container.clear()
                (container.update if hasattr(container, "update") else container.extend)(original)
        for read, write, original in self._variables:
            if read() is not original:
                write(original)

    def settle(self) -> None:
        """Accepts what the trace itself has changed, and lets go of the tensors."""
        self._remember()
        self._originals, self._variables, self._seen = [], [], {}

    def _remember(self) -> None:
        self._patterns = list(map(_pattern, self._containers))
        self._structure = self._read_structure()
        values = ((each.read, each.read()) for each in self._variables)
        self._values = [
            (read, Tensor if isinstance(value, Tensor) else value) for read, value in values
        ]

    def _read_structure(self) -> list[Any]:
        """What a comparison of dictionaries misses."""
        return [*map(type, self.modules), *map(list, self._sequences)]

    def _identities(self) -> list[int]:
        return [id(self._classes.get(id(each), each)) for each in self._containers]

    def _changed_containers(self) -> Iterator[tuple[Any, Any]]:
        for container, original in zip(self._containers, self._originals, strict=True):
            now, before = _contents(container), _contents(original)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                yield container, original

    def _visit(self, value: Any, depth: int, is_root: bool = False) -> None:
        if (
            id(value) in self._seen
            or depth > _DEEPEST
            or isinstance(value, Tensor | types.ModuleType)
        ):
            return
        self._seen[id(value)] = value  # held, so that no other takes its id
        if isinstance(value, torch.nn.Module):
            self._visit_module(value)
        elif isinstance(value, _UNWATCHABLE):
            self.unwatchable.append(type(value))
        elif isinstance(value, types.MethodType):
            self._visit(value.__self__, depth)
            self._visit(value.__func__, depth, is_root)
        elif isinstance(value, functools.partial):
            self._visit((value.func, *value.args, value.keywords), depth)
        elif isinstance(value, types.FunctionType) and (is_root or not _is_of_a_library(value)):
            self._visit_function(value, depth)
        elif isinstance(value, _CONTAINERS) and len(value) <= _LONGEST:
            self._watch(value, depth + 1)
        elif isinstance(value, tuple):
            for each in value[:_LONGEST]:
                self._visit(each, depth + 1)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, property):
            self._visit(value.fget, depth)
        elif "__wrapped__" in getattr(value, "__dict__", ()):
            self._visit(value.__wrapped__, depth)
        elif not _is_of_a_library(type(value)) or type(value).__name__.endswith("Namespace"):
            self._visit(getattr(value, "__dict__", None), depth)
            for name in getattr(value, "__slots__", ()):
                self._watch_variable(_attribute(value, name), depth + 1, [])

    def _visit_module(self, module: torch.nn.Module) -> None:
        self.modules.append(module)
        self._watch(vars(module), 1, skipped=private_torch.MODULE_INTERNALS)
        for table in private_torch.member_tables(module):
            self._watch(table, 0)
        self._containers += private_torch.hook_tables(module)
        for parent in type(module).__mro__:
            self._visit(parent, 0)

    def _visit_class(self, kind: type) -> None:
        is_a_layer = issubclass(kind, torch.nn.Module) and kind is not torch.nn.Module
        if not _is_of_a_library(kind) or (is_a_layer and "forward" in vars(kind)):
            attributes = vars(kind)
            self._classes[id(attributes)] = kind
            special = frozenset(name for name in attributes if name.startswith("__"))
            self._watch(attributes, 1, skipped=special)

    def _watch(self, container: Any, depth: int, skipped: frozenset[str] = frozenset()) -> None:
        self._containers.append(container)
        for key, value in list(
            container.items() if isinstance(container, Mapping) else enumerate(container)
        ):
            if isinstance(value, Tensor) and not isinstance(container, set):
                self.fetchers.append(functools.partial(container.__getitem__, key))
            elif key not in skipped:
                self._visit(value, depth)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        names = list(dict.fromkeys(_names_in(function.__code__)))
        scopes = [function.__globals__]
        for cell in function.__closure__ or ():
            self._watch_variable(_attribute(cell, "cell_contents"), depth, scopes)
        for scope in scopes:  # it grows, by the user's own modules that the function names
            for name in (name for name in names if name in scope):
                self._watch_variable(_item(scope, name), depth, scopes)
        self._visit(function.__defaults__, depth)

    def _watch_variable(self, access: _Access, depth: int, scopes: list[dict[str, Any]]) -> None:
        read, write = access
        try:
            value = read()
        except (AttributeError, ValueError):  # an empty slot, or cell
            return
        if isinstance(value, types.ModuleType):
            is_known = value.__name__.partition(".")[0] in _LIBRARIES or any(
                vars(value) is each for each in scopes
            )
            scopes += [] if is_known else [vars(value)]
            return
        self._variables.append(_Variable(read, write, value))
        self.fetchers += [read] * isinstance(value, Tensor)
        self._visit(value, depth + isinstance(value, types.FunctionType))


def _attribute(owner: Any, name: str) -> _Access:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _item(scope: dict[str, Any], name: str) -> _Access:
    return functools.partial(scope.__getitem__, name), functools.partial(scope.__setitem__, name)


def _is_of_a_library(definition: Any) -> bool:
    return (getattr(definition, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _contents(container: Any) -> list[Any]:
    if isinstance(container, set):
        return sorted(container, key=id)
    return [*container, *container.values()] if isinstance(container, Mapping) else list(container)


def _pattern(container: Any) -> Any:
    def part(value: Any) -> Any:
        return _AnyTensor() if isinstance(value, Tensor) else value

    if isinstance(container, Mapping):
        return {key: part(value) for key, value in container.items()}
    if isinstance(container, set):
        return set(container)
    return (collections.deque if isinstance(container, collections.deque) else list)(
        map(part, container)
    )
