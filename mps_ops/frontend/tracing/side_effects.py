"""Finds a traced function's writes to the sandbox's copies, and applies them to the originals."""

import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from mps_ops.frontend.tracing import allowlist, arguments
from mps_ops.frontend.tracing.guards import MISSING, Source, is_same
from mps_ops.frontend.tracing.placeholders import Untraceable

Store = Callable[[object], object]
SourceOf = Callable[[object], Source]

_STORES = "it stores something outside itself"


class Effect(NamedTuple):
    apply: Callable[[], object]
    counter: Source | None = None  # the guard that it breaks, if it only updates a count


class Counter:
    """Stands in for a number or a list, to prove that a function only adds to it."""

    def __add__(self, other: object) -> "Counter":
        return self

    def append(self, item: object) -> None:
        pass

    def __format__(self, format_spec: str) -> str:
        return "a counter"

    def _refuse(self, *others: object) -> NoReturn:
        raise Untraceable("it reads its counter")

    __radd__ = __sub__ = __add__
    __bool__ = __eq__ = __ne__ = __hash__ = __getattr__ = _refuse


class SideEffects:
    def __init__(self) -> None:
        self._finders: list[Callable[[], Iterator[Effect]]] = []
        self._messages: list[Effect] = []

    def watch_container(self, real: object, copy: Any, source_of: SourceOf) -> None:
        """Watches the copy. `source_of` maps a key to its source, and MISSING to the length's."""
        finder = functools.partial(_container_effects, real, copy.copy(), copy, source_of)
        self._finders.append(finder)

    def watch_cell(self, real: types.CellType, copy: types.CellType, source: Source) -> None:
        before = copy.cell_contents

        def effects() -> Iterator[Effect]:
            store = functools.partial(setattr, real, "cell_contents")
            return _write(store, before, copy.cell_contents, source)

        self._finders.append(effects)

    def watch_globals(
        self, real: dict[str, object], copy: dict[str, object], source_of: SourceOf
    ) -> None:
        """Watches a copy of the globals, which holds only assigned names and Python's dunders."""

        def effects() -> Iterator[Effect]:
            for name in (name for name in copy if not name.startswith("__")):
                store = functools.partial(operator.setitem, real, name)
                yield from _write(store, real.get(name, MISSING), copy[name], source_of(name))
                if name in real and is_same(copy[name], real[name]):
                    yield Effect(functools.partial(store, copy[name]))  # it may have no guard

        self._finders.append(effects)

    def add_message(self, send: Callable[[], object]) -> None:
        self._messages.append(Effect(send))

    def found(self) -> list[Effect]:
        """Returns the writes and messages. Raises Untraceable if a write cannot be applied."""
        return [*(effect for finder in self._finders for effect in finder()), *self._messages]

    def clear(self) -> None:
        self._finders.clear()
        self._messages.clear()


def _container_effects(real: Any, before: Any, after: Any, source_of: SourceOf) -> Iterator[Effect]:
    """Yields one effect for each changed item, so that other threads' writes survive."""
    if isinstance(after, set):
        if before - after or not all(map(allowlist.is_immutable, after)):
            raise Untraceable(_STORES)
        yield from (Effect(functools.partial(real.add, item)) for item in after - before)
        return
    old, new = (
        part if isinstance(part, dict) else dict(enumerate(part)) for part in (before, after)
    )
    if list(new)[: len(old)] != list(old) or not all(map(allowlist.is_immutable, new)):
        raise Untraceable(_STORES)
    for key, value in new.items():
        if isinstance(after, list) and key not in old:
            yield from _write(real.append, None, value, source_of(MISSING), is_appended=True)
        else:
            store = functools.partial(operator.setitem, real, key)
            yield from _write(store, old.get(key, MISSING), value, source_of(key))


def _write(
    store: Store, old: object, new: object, source: Source, is_appended: bool = False
) -> Iterator[Effect]:
    if new is old and not is_appended:
        return
    values, _ = arguments.flatten(new)
    # A plain Tensor depends on no input, so it has real data and is safe to store.
    if not all(type(value) is Tensor or allowlist.is_immutable(value) for value in values):
        raise Untraceable(_STORES)
    is_count = is_appended or (type(old) in (int, float) and type(new) is type(old))
    yield Effect(functools.partial(store, new), source if is_count else None)
