"""Runs a function so that the tracer sees every read and write of outside state.

Its own bytecode runs, but with other globals and closure cells. Whatever it reads through those,
or through its arguments, adds a guard. It gets an immutable value or an allowed function as it is,
a placeholder for a tensor, a copy of a container, and a proxy for anything else. So a trace changes
nothing, and there is nothing to undo when it stops at something that is not known to be safe.
"""

import builtins
import collections
import functools
import sys
import types
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

from torch import Tensor

from mps_ops.frontend.tracing import allowlist, arguments, attributes, intrinsics
from mps_ops.frontend.tracing.guards import MISSING, Guards, Source
from mps_ops.frontend.tracing.placeholders import Untraceable, is_number
from mps_ops.frontend.tracing.proxy import Args, Kwargs, Proxy, Referent, referent_of
from mps_ops.frontend.tracing.side_effects import Counter, SideEffects
from mps_ops.frontend.tracing.tracer import Tracer

Copy = TypeVar("Copy")

_CONTAINERS = (dict, collections.OrderedDict, list, set)
_LONGEST_CONTAINER = 1024  # every call checks every item
_METHOD_PARTS = "__func__", "__self__"
_PARTIAL_PARTS = "func", "args", "keywords"


class Sandbox:
    def __init__(
        self, tracer: Tracer, counters: Container[Source], *, allows_effects: bool
    ) -> None:
        """`counters` names the numbers and list lengths for which the function gets a Counter."""
        self.tracer, self.allows_effects, self._counters = tracer, allows_effects, counters
        self.guards = Guards()
        self.effects = SideEffects()
        self.referents: list[Referent] = []
        self._reads: dict[Source, object] = {}
        self._wrapped: dict[int, tuple[Referent, object]] = {}
        self._copies: dict[int, tuple[object, Any]] = {}  # of functions, cells and globals
        self._builtins = intrinsics.builtins_for(self)

    def close(self) -> None:
        """Drops the user's objects, which the cycles with proxies would otherwise keep alive."""
        for held in self.referents, self._reads, self._wrapped, self._copies, self.effects:
            held.clear()

    def wrap(self, value: object, source: Source) -> Any:
        """Guards what `source` reads, and returns what the function gets in its place."""
        if source not in self._reads:  # Another thread may change the value between reads.
            self._reads[source] = self._wrap(value, source)
        return self._reads[source]

    def _wrap(self, value: Any, source: Source) -> object:
        guards, kind = self.guards, type(value)
        if value is MISSING or allowlist.is_pure(value):
            guards.require_identity(source, value)
            return value
        if allowlist.is_immutable(value):
            guards.require_value(source, value)
            return Counter() if source in self._counters else value
        if issubclass(kind, Tensor):
            guards.fetch_tensor(source, kind)
            return self.tracer.state_tensor(value)
        if id(value) in self._wrapped:
            referent, wrapped = self._wrapped[id(value)]
            guards.require_alias(source, referent.source)
            return wrapped
        if issubclass(kind, type | types.ModuleType):
            return self._proxy(Referent(value, guards.require_identity(source, value)))
        return self._wrap_object(Referent(value, guards.require_type(source, kind)))

    def wrap_constant(self, value: object) -> object:
        return self.wrap(value, self.guards.constant(value))

    def item(self, table: Mapping[str, object], source: Source, key: str) -> object:
        """Reads and guards only one item of a namespace. Returns MISSING if absent."""
        _, copy = self._wrapped.get(id(table), (None, None))
        if type(copy) is dict:
            return copy.get(key, MISSING)
        if key not in table:
            self.guards.require(f"{self.guards.value(sys.intern(key))} not in {source}")
            return MISSING
        return self.wrap(table[key], self._item_source(source, key))

    def _item_source(self, table: Source, key: object) -> Source:
        if type(key) is int:
            return f"{table}[{key}]"
        return f"{table}[{self.guards.value(sys.intern(key) if type(key) is str else key)}]"

    def _wrap_object(self, referent: Referent) -> object:
        value, source = referent
        kind = type(value)
        if kind is types.MethodType:
            parts = (self.wrap(getattr(value, name), f"{source}.{name}") for name in _METHOD_PARTS)
            return types.MethodType(*parts)
        if kind is functools.partial:
            function, args, keywords = (
                self.wrap(getattr(value, name), f"{source}.{name}") for name in _PARTIAL_PARTS
            )
            return functools.partial(function, *args, **keywords)
        if allowlist.is_tuple_type(kind) and len(value) <= _LONGEST_CONTAINER:
            return arguments.sequence_of(kind, self._items(referent))
        is_short = kind in _CONTAINERS and len(value) <= _LONGEST_CONTAINER
        if is_short and (kind is list or allowlist.is_immutable(tuple(value))):
            return self._container(referent)
        self.guards.require_distinct(source, value.__code__ if kind is types.FunctionType else kind)
        return self._proxy(referent)

    def _proxy(self, referent: Referent) -> Proxy:
        proxy = Proxy(self, len(self.referents))
        self.referents.append(referent)
        self._wrapped[id(referent.value)] = referent, proxy
        return proxy

    def _items(self, sequence: Referent) -> list[object]:
        items = list(sequence.value)
        self.guards.require(f"len({sequence.source})", f" == {len(items)}")
        return [self.wrap(item, f"{sequence.source}[{index}]") for index, item in enumerate(items)]

    def _container(self, referent: Referent) -> object:
        real, source = referent
        copy = type(real)()
        self._wrapped[id(real)] = referent, copy
        if isinstance(copy, list):
            copy += self._items(referent)
            if f"len({source})" in self._counters:
                self._wrapped[id(real)] = referent, Counter()
        else:
            contents = real.copy()  # another thread may be writing to it
            self.guards.require(f"tuple({source})", f" == {self.guards.value(tuple(contents))}")
            if isinstance(contents, dict):
                pairs = contents.items()
                contents = {key: self.wrap(v, self._item_source(source, key)) for key, v in pairs}
            copy.update(contents)
        self.effects.watch_container(
            real,
            copy,
            lambda key: f"len({source})" if key is MISSING else self._item_source(source, key),
        )
        return self._wrapped[id(real)][1]

    def has_copied(self, container: object) -> bool:
        return any(container is copy for _, copy in self._wrapped.values())

    attribute = attributes.read
    set_attribute = attributes.write
    special_method = attributes.special_method

    def call(self, proxy: Proxy, args: Args, kwargs: Kwargs) -> object:
        function, source = referent_of(proxy)
        if handler := intrinsics.handler_for(function):
            return handler(self, *args, **kwargs)
        if allowlist.is_message(function) and self.allows_effects:
            intrinsics.queue_message(self, function, args, kwargs)
            return None
        if allowlist.is_query(function):
            return self._query(Referent(function, source), args, kwargs)
        if type(function) is types.FunctionType:
            copy = self._copy_of(function, lambda: self._copy_function(function, source))
            return copy(*args, **kwargs)
        if isinstance(function, type | types.BuiltinFunctionType):
            raise Untraceable(f"it calls {function.__qualname__}, which is not known to be pure")
        return attributes.special_method(self, proxy, "__call__")(*args, **kwargs)

    def _query(self, query: Referent, args: Args, kwargs: Kwargs) -> object:
        """Calls a query, such as a cached function. The guard calls it again, as eager would."""
        given = tuple(float(arg) if is_number(arg) else arg for arg in args)
        named = tuple(kwargs.items())
        if not allowlist.is_immutable((given, named)) or self.tracer.modes_have_changed:
            raise Untraceable(f"it calls {query.value.__name__} in a way that we cannot repeat")
        self.guards.makes_calls |= bool(given or named)
        function = self.guards.require_identity(query.source, query.value)
        source = f"{function}(*{self.guards.value(given)}, **dict({self.guards.value(named)}))"
        with self.tracer.paused():
            result = query.value(*given, **kwargs)
        return self.wrap(result, source)

    def _copy_function(self, real: types.FunctionType, source: Source) -> types.FunctionType:
        code = real.__code__
        self.guards.require_identity(f"{source}.__code__", code)
        if statement := allowlist.unsupported_statement(code):
            raise Untraceable(f"{real.__qualname__} has a {statement} statement")
        table = self.guards.require_identity(f"{source}.__globals__", real.__globals__)
        scope = self._copy_of(real.__globals__, lambda: self._globals(real.__globals__, table))
        cells = tuple(
            self._cell(cell, f"{source}.__closure__[{index}].cell_contents")
            for index, cell in enumerate(real.__closure__ or ())
        )
        defaults = self.wrap(real.__defaults__, f"{source}.__defaults__")
        copy = types.FunctionType(code, scope, real.__name__, defaults, cells)
        if code.co_kwonlyargcount:
            copy.__kwdefaults__ = self.wrap(real.__kwdefaults__, f"{source}.__kwdefaults__")
        return copy

    def _cell(self, real: types.CellType, source: Source) -> types.CellType:
        contents = self.wrap(real.cell_contents, source)

        def new_cell() -> types.CellType:
            copy = types.CellType(contents)
            self.effects.watch_cell(real, copy, source)
            return copy

        return self._copy_of(real, new_cell)

    def _globals(self, real: dict[str, object], source: Source) -> dict[str, object]:
        def read(name: str) -> object:
            found = self.item(real, source, name)
            if found is MISSING and name not in self._builtins and hasattr(builtins, name):
                found = self.wrap_constant(getattr(builtins, name))
            if found is MISSING:
                raise KeyError(name)
            return found

        copy = _Globals(read, __builtins__=self._builtins)
        self.effects.watch_globals(real, copy, functools.partial(self._item_source, source))
        return copy

    def _copy_of(self, real: object, make: Callable[[], Copy]) -> Copy:
        if id(real) not in self._copies:
            self._copies[id(real)] = real, make()
        copy: Copy = self._copies[id(real)][1]
        return copy


class _Globals(dict[str, object]):
    """Reads each global on demand, since Python calls __missing__ on a dict subclass."""

    def __init__(self, read: Callable[[str], object], **initial: object) -> None:
        super().__init__(initial)
        self._read = read

    def __missing__(self, name: str) -> object:
        return self._read(name)
