"""The Python state that a traced function may have read. If that changes, it is traced again."""

import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from mps_ops.runtime import private_torch

_DEEPEST = 3  # containers and plain objects, inside one another
_LONGEST = 256  # a longer container is data, not settings


class _AnyTensor:
    """Which tensor it is does not matter: it is fetched afresh for each call."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor)


class Snapshot:
    """Of modules, closures and the globals that a function names, and of what is inside those."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.modules: list[torch.nn.Module] = []
        self.fetchers: list[Callable[[], Tensor]] = []
        self._containers: list[Any] = []
        self._variables: list[tuple[Callable[[], Any], Any]] = []
        self._seen: set[int] = set()
        for root in roots:
            self._visit(root, 0, is_root=True)
        if self.modules:
            self._containers += private_torch.global_hook_tables()
        self._originals = [each.copy() for each in self._containers]
        self._expected = list(map(_pattern, self._containers))
        self._module_state = {id(vars(each)) for each in self.modules}
        self._module_state.update(
            id(t) for each in self.modules for t in private_torch.member_tables(each)
        )

    def holds(self) -> bool:
        try:
            for read, expected in self._variables:
                if read() is not expected and not (
                    expected is Tensor and isinstance(read(), Tensor)
                ):
                    return False
            return self._expected == self._containers  # one loop, in C
        except (LookupError, RuntimeError, TypeError, ValueError):  # gone, or now an array
            return False

    def is_like(self, other: "Snapshot") -> bool:
        """Whether it still holds, and watches the very same things."""
        return list(map(id, self._containers)) == list(map(id, other._containers)) and self.holds()

    def changes(self) -> Iterator[tuple[Any, bool]]:
        """Each container that has changed since it was taken, and whether it is a module's own."""
        for container, original in zip(self._containers, self._originals, strict=True):
            now, before = _contents(container), _contents(original)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                yield container, id(container) in self._module_state

    def restore(self) -> None:
        for container, original in zip(self._containers, self._originals, strict=True):
            if isinstance(container, list):
                container[:] = original
            else:
                for key in container.keys() - original.keys():
                    del container[key]
                container.update(original)

    def settle(self) -> None:
        """Accepts what the trace itself has changed, and lets go of the tensors."""
        self._expected = list(map(_pattern, self._containers))
        self._variables = [
            (read, Tensor if old is Tensor else read()) for read, old in self._variables
        ]
        self._originals, self.modules = [], []

    def _visit(self, value: Any, depth: int, is_root: bool = False) -> None:
        if id(value) in self._seen or depth > _DEEPEST:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.nn.Module):
            self._visit_module(value)
        elif isinstance(value, types.MethodType):
            self._visit(value.__self__, depth)
            self._visit(value.__func__, depth, is_root)
        elif isinstance(value, functools.partial):
            self._visit((value.func, *value.args, value.keywords), depth)
        elif isinstance(value, types.FunctionType):
            if is_root or not _is_of_a_library(value):
                self._visit_function(value, depth)
        elif type(value) in (dict, list) and len(value) <= _LONGEST:
            self._watch(value, depth + 1)
        elif isinstance(value, tuple):
            for each in value[:_LONGEST]:
                self._visit(each, depth + 1)
        elif hasattr(value, "__wrapped__") and not isinstance(value, Tensor | types.ModuleType):
            self._visit(value.__wrapped__, depth)
        elif not isinstance(value, Tensor | type | types.ModuleType) and not _is_of_a_library(
            type(value)
        ):
            self._visit(getattr(value, "__dict__", None), depth)

    def _visit_module(self, module: torch.nn.Module) -> None:
        self.modules.append(module)
        self._watch(vars(module), 1, skipped=private_torch.MODULE_INTERNALS)
        for table in private_torch.member_tables(module):
            self._watch(table, 0)
        self._containers += private_torch.hook_tables(module)
        self._visit(type(module).forward, _DEEPEST - 1)

    def _watch(self, container: Any, depth: int, skipped: frozenset[str] = frozenset()) -> None:
        self._containers.append(container)
        for key, value in list(
            container.items() if isinstance(container, dict) else enumerate(container)
        ):
            if isinstance(value, Tensor):
                self.fetchers.append(functools.partial(container.__getitem__, key))
            elif key not in skipped:
                self._visit(value, depth)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        scope = function.__globals__
        names = [name for name in _names_in(function.__code__) if name in scope]
        readers = [functools.partial(scope.__getitem__, name) for name in dict.fromkeys(names)]
        readers += (
            functools.partial(getattr, cell, "cell_contents") for cell in function.__closure__ or ()
        )
        for read in readers:
            try:
                value = read()
            except ValueError:  # an empty cell
                continue
            if isinstance(value, Tensor):
                self.fetchers.append(read)
            if not isinstance(value, types.ModuleType | type):
                self._variables.append((read, Tensor if isinstance(value, Tensor) else value))
                self._visit(value, depth + isinstance(value, types.FunctionType))


def _is_of_a_library(definition: Any) -> bool:
    package = (getattr(definition, "__module__", None) or "").partition(".")[0]
    return package in ("torch", "mps_ops", "builtins", "logging", "numpy")


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else container


def _pattern(container: Any) -> Any:
    def part(value: Any) -> Any:
        return _AnyTensor() if isinstance(value, Tensor) else value

    if isinstance(container, dict):
        return {key: part(value) for key, value in container.items()}
    return list(map(part, container))
