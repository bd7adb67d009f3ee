"""Builds the guards: the conditions on Python's state under which a trace may be replayed.

A source is the text of an expression that reads a value, starting from the call's own objects. So
the guards keep no model alive. Names and values are bound as constants, and never enter the text.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from torch import Tensor

Source = str
# A check takes the call's objects, and returns the tensors that the trace read, or None on failure.
Check = Callable[[Sequence[object]], tuple[Tensor, ...] | None]

MISSING = object()


def is_same(found: object, expected: object) -> bool:
    """Compares immutable values more strictly than == does: 1 is not 1.0, nor 0.0 -0.0."""
    if found is expected:
        return True
    if type(found) is not type(expected):
        return False
    if isinstance(found, tuple) and isinstance(expected, tuple):
        return len(found) == len(expected) and all(map(is_same, found, expected))
    return repr(found) == repr(expected)


class Guards:
    def __init__(self) -> None:
        self.makes_calls = False  # whether a guard calls a function with arguments
        self._lines: dict[Source, str] = {}  # keyed by the source that the line reads
        self._constants: list[object] = []
        self._constant_names: dict[int, str] = {}
        self._variables: dict[Source, str] = {}
        self._by_value: set[str] = set()  # the constants that need only be equal
        self._classes: dict[str, type] = {}  # keyed by the name that members_of gives
        self._tensors: list[str] = []
        self._distinct: dict[int, list[str]] = defaultdict(list)

    def constant(self, value: object) -> Source:
        if id(value) not in self._constant_names:
            self._constant_names[id(value)] = f"c{len(self._constants)}"
            self._constants.append(value)
        return self._constant_names[id(value)]

    def value(self, value: object) -> Source:
        """Binds an immutable constant, which `is_like` compares by value and not by identity."""
        name = self.constant(value)
        self._by_value.add(name)
        return name

    def members_of(self, kind: type) -> Source:
        name = f"members_of_{self.constant(kind)}"
        self._classes[name] = kind
        return name

    def require(self, source: Source, condition: str = "") -> None:
        self._lines.setdefault(source, f"if not ({source}{condition}): return None")

    def require_identity(self, source: Source, value: object) -> Source:
        """Guards the value's identity, and returns a cheaper source for it."""
        name = self.constant(value)
        if source != name:
            self.require(source, f" is {name}")
        return name

    def require_value(self, source: Source, value: object) -> None:
        name = self.value(value)
        test = f"(found := {source}) is not {name} and not is_same(found, {name})"
        self._lines.setdefault(source, f"if {test}: return None")

    def require_type(self, source: Source, kind: type) -> Source:
        """Guards the object's type, and returns a variable that holds the object."""
        if source not in self._variables:
            name = self._variables[source] = f"v{len(self._variables)}"
            test = f"type({name} := {source}) is not {self.constant(kind)}"
            self._lines[f"type({source})"] = f"if {test}: return None"
        return self._variables[source]

    def require_distinct(self, variable: Source, group: object) -> None:
        """Guards that a group's objects stay distinct, as the function may test them with `is`."""
        self._distinct[id(group)].append(variable)

    def require_alias(self, source: Source, other: Source) -> None:
        if other not in (source, self._variables.get(source)):
            self.require(source, f" is {other}")

    def fetch_tensor(self, source: Source, kind: type) -> None:
        """Makes the check return this tensor too."""
        self._tensors.append(self.require_type(source, kind))

    def drop(self, source: Source) -> None:
        self._lines.pop(source, None)

    def is_like(self, other: "Guards") -> bool:
        if self._body() != other._body() or len(self._constants) != len(other._constants):
            return False
        pairs = zip(self._constants, other._constants, strict=True)
        return all(
            is_same(mine, theirs) if f"c{index}" in self._by_value else mine is theirs
            for index, (mine, theirs) in enumerate(pairs)
        )

    def compile(self) -> Check:
        """Returns the check as straight-line code, because it runs at every call."""
        lines = [
            "def check(roots):",
            "  try:",
            *(f"    {line}" for line in self._body()),
            "  except (AttributeError, LookupError, TypeError, ValueError):",
            "    return None",
        ]
        names = {f"c{index}": value for index, value in enumerate(self._constants)}
        names.update((name, vars(kind)) for name, kind in self._classes.items())
        names.update(MISSING=MISSING, is_same=is_same)
        made: dict[str, Check] = {}
        exec("\n".join(lines), names, made)
        return made["check"]

    def _body(self) -> list[str]:
        groups = (group for group in self._distinct.values() if len(group) > 1)
        return [
            *self._lines.values(),
            *(
                f"if len({{{', '.join(f'id({name})' for name in group)}}}) < {len(group)}: "
                "return None"
                for group in groups
            ),
            f"return ({''.join(f'{name}, ' for name in self._tensors)})",
        ]
