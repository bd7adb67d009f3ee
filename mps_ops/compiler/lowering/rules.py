"""The table of what each PyTorch function lowers to, and what a rule works with."""

import contextlib
import functools
import inspect
import numbers
import operator
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import UnionType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F

from mps_ops.compiler.ir.nodes import Node, Unfusable
from mps_ops.runtime import private_torch
from mps_ops.runtime.runtime_values import CallInt

Function = TypeVar("Function", bound=Callable[..., object])
Ints = int | Sequence[int]

_NAMESPACES: dict[str, object] = {
    "torch": torch,
    "Tensor": torch.Tensor,
    "F": F,
    "special": torch.special,
    "linalg": torch.linalg,
    "operator": operator,
    "nn": private_torch.nn_functions,
}
_signature_of = functools.cache(inspect.signature)
_NUMBER_TYPES = {bool: numbers.Integral, int: numbers.Integral, float: numbers.Real}


class Options(NamedTuple):
    """These say how a whole graph is lowered and run."""

    prefer_aten_until_tuned: bool = False  # for matmuls and convolutions that may suit ATen
    save_matmuls: bool = False  # for backward, which otherwise computes them again
    require_full_fusion: bool = False  # a function with an effect or an ATen call runs as it is
    channels_last: bool = False  # convolutions give BHWC, whatever they get


class Rule(NamedTuple):
    name: str
    lower: Callable[..., object]  # takes the function's arguments, with nodes for tensors
    in_place: bool = False  # whether the result replaces the first argument
    takes_context: bool = False

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Declines the overloads that the rule's signature and annotations leave out."""
        signature = _signature_of(self.lower)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise Unfusable(f"we cannot take its arguments: {error}") from None
        for name, given in bound.arguments.items():
            parameter = signature.parameters[name]
            values = given.values() if parameter.kind is parameter.VAR_KEYWORD else [given]
            for value in given if parameter.kind is parameter.VAR_POSITIONAL else values:
                if not _is_of_type(value, parameter.annotation):
                    raise Unfusable(f"we cannot take {value!r} for its {name}")
        return self.lower(*args, **kwargs)

    def runtime_ints(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        """Returns the arguments whose annotations say that they may be a CallInt."""
        parameters = dict(list(_signature_of(self.lower).parameters.items())[self.takes_context :])
        given = {**dict(zip(parameters, args, strict=False)), **kwargs}
        return [
            given.get(name)
            for name, parameter in parameters.items()
            if CallInt in typing.get_args(parameter.annotation)
        ]


def _is_of_type(value: object, annotation: Any) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (UnionType, typing.Union):
        return any(_is_of_type(value, part) for part in parts)
    if origin is Sequence:
        return isinstance(value, list | tuple) and all(_is_of_type(v, parts[0]) for v in value)
    is_open = annotation in (Any, inspect.Parameter.empty) or not isinstance(annotation, type)
    return is_open or isinstance(value, _NUMBER_TYPES.get(annotation, origin or annotation))


class Changed(NamedTuple):
    """A rule returns this if it updates tensors."""

    result: object
    updates: Sequence[tuple[Node, Node]]  # each tensor with its new value


RULES: dict[object, Rule] = {}


def lowers(names: str, *, takes_context: bool = False) -> Callable[[Function], Function]:
    """Registers a rule, and its in-place form. A name with no prefix counts in every namespace."""

    def register(function: Function) -> Function:
        for full_name in names.split():
            prefix, _, name = full_name.rpartition(".")
            dunder = name.startswith("__")
            for space in [_NAMESPACES[prefix]] if prefix else _NAMESPACES.values():
                changing = f"i{name}" if space is operator else f"{name}_"
                spellings = {name: False, f"__i{name[2:]}" if dunder else changing: True}
                for spelling, in_place in spellings.items():
                    if inspect.isroutine(routine := getattr(space, spelling, None)):
                        RULES[routine] = Rule(name, function, in_place, takes_context)
        return function

    return register


def lowers_operators(*targets: private_torch.OpOverload) -> Callable[[Function], Function]:
    """Registers a rule for custom operators. The rule takes the context."""

    def register(function: Function) -> Function:
        for op in targets:
            name = op.name().partition("::")[2]
            RULES[op] = RULES[op.overloadpacket] = Rule(name, function, takes_context=True)
        return function

    return register


@contextlib.contextmanager
def operator_checks() -> Iterator[None]:
    """Declines what the checks of our own operators refuse, as ATen may accept more."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise Unfusable(str(error)) from None


def axis_of(node: Node, dim: object, added: int = 0) -> int:
    rank = max(node.rank + added, 1)
    if not isinstance(dim, numbers.Integral) or not -rank <= int(dim) < rank:
        raise Unfusable(f"a tensor of shape {node.shape} has no axis {dim}")
    return int(dim) % rank


def listed(values: Sequence[Any]) -> list[int]:
    """Returns integers that came one by one, or as one sequence."""
    is_one_sequence = len(values) == 1 and isinstance(values[0], list | tuple)
    items = values[0] if is_one_sequence else values
    if not _is_of_type(items, Sequence[int]):
        raise Unfusable(f"we need plain integers in place of {list(items)}")
    return list(map(int, items))
