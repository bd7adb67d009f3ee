"""Takes modules, configs and their containers apart into tensors and a layout, and rebuilds them.

A layout is hashable, and holds all else. So two layers with equal layouts run the same code.
"""

import functools
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput

from mps_ops.frontend.tracing import allowlist, arguments
from mps_ops.frontend.tracing.placeholders import Untraceable
from mps_ops.runtime import private_torch

# A layout starts with one of these. A container's goes on with its type, parts and any keys.
_CONSTANT, _OPAQUE, _TENSOR, _NAMED, _SEQUENCE, _PARTIAL, _MAPPING, _OBJECT = range(8)
Layout = tuple[Any, ...]

_NO_HOOKS = _MAPPING, OrderedDict, (), ()
_PLAIN = {type(None), bool, int, str}
_NEVER_IN_A_TRACE = {"forward", *private_torch.MODULE_CALL_STEPS}


class _Identity:
    """Stands for an object that we do not look into, and take to be constant."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class Flattener:
    def __init__(self, named: Mapping[int, str] | None = None, hides_index: bool = False) -> None:
        """`named` gives objects a name, by their id, and `hides_index` each `layer_idx` "index"."""
        self.tensors: list[Tensor] = []
        self.indices: set[int] = set()  # every value of a `layer_idx`
        self.opaque: list[object] = []
        self.objects: list[object] = []
        self.containers: list[Iterable[object]] = []  # live views of all that could change
        self._named, self._hides_index = named or {}, hides_index
        self._layouts: dict[int, Layout] = {}

    def __call__(self, value: Any) -> Layout:
        kind = type(value)
        if kind in _PLAIN:
            return _CONSTANT, kind, value
        if id(value) in self._named:
            return _NAMED, self._named[id(value)]
        if issubclass(kind, Tensor | torch.nn.Module | PreTrainedConfig):
            if id(value) not in self._layouts:
                self._layouts[id(value)] = _OPAQUE, _Identity(value)  # in case it holds itself
                self._layouts[id(value)] = self._shared(value)
            return self._layouts[id(value)]
        if kind in (dict, OrderedDict) or issubclass(kind, ModelOutput):
            self.containers.append(value.values())
            return _MAPPING, kind, tuple(map(self, value.values())), tuple(value)
        if kind in (list, set) or allowlist.is_tuple_type(kind):
            self.containers += [value] * (kind in (list, set))
            parts = frozenset if kind is set else tuple  # A set's copy may have another order.
            return _SEQUENCE, kind, parts(map(self, value))
        if kind is functools.partial:
            return _PARTIAL, kind, tuple(map(self, (value.func, value.args, value.keywords)))
        if allowlist.is_immutable(value):
            return _CONSTANT, kind, value
        self.opaque.append(value)
        return _OPAQUE, _Identity(value)

    def _shared(self, value: Any) -> Layout:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return _TENSOR, len(self.tensors) - 1
        self.objects.append(value)
        self.containers.append(vars(value).values())
        if not _NEVER_IN_A_TRACE.isdisjoint(vars(value)):
            raise Untraceable(f"its {type(value).__name__} is compiled, or has a patched forward")
        members = {
            name: self._member(value, name) for name in vars(value) if "_mps_ops" not in name
        }
        return _OBJECT, type(value), tuple(members.values()), tuple(members)

    def _member(self, owner: object, name: str) -> Layout:
        value = vars(owner)[name]
        if name == "layer_idx":
            self.indices.update([value] * (type(value) is int))
            return (_NAMED, "index") if self._hides_index else self(value)
        if name in private_torch.HOOK_TABLES:
            self.containers.append(value.values())
            # transformers leaves its own behind. They act only if a call asks for more outputs.
            if any("output_capturing" not in str(hook) for hook in value.values()):
                raise Untraceable(f"its {type(owner).__name__} has a hook")
        return _NO_HOOKS if isinstance(value, dict) and "_hooks" in name else self(value)


def rebuilt(layout: Layout, tensors: Sequence[object], named: Mapping[str, object]) -> Any:
    """Returns a copy that holds these tensors."""
    form, first, *rest = layout
    if form in (_CONSTANT, _OPAQUE):
        return rest[0] if form is _CONSTANT else first.value
    if form in (_TENSOR, _NAMED):
        return tensors[first] if form is _TENSOR else named[first]
    items = [rebuilt(part, tensors, named) for part in rest[0]]
    if form is _SEQUENCE:
        return arguments.sequence_of(first, items)
    if form is _PARTIAL:
        return functools.partial(items[0], *items[1], **items[2])
    members = dict(zip(rest[1], items, strict=True))
    if form is _MAPPING:
        return first(**members) if issubclass(first, ModelOutput) else first(members)
    made = object.__new__(first)
    vars(made).update(members)
    return made
