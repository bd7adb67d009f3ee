"""The table of what each PyTorch function lowers to, and what a rule works with."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F

from mps_ops.compiler.ir.nodes import Node
from mps_ops.runtime import private_torch

Function = TypeVar("Function", bound=Callable[..., Any])

_NAMESPACES: dict[str, Any] = {
    "torch": torch,
    "Tensor": torch.Tensor,
    "F": F,
    "special": torch.special,
    "linalg": torch.linalg,
    "operator": operator,
    "nn": private_torch.nn_functions,
}


class Options(NamedTuple):
    """How a whole graph is to be lowered and run."""

    prefer_aten_until_tuned: bool = False  # for matmuls and convolutions that may suit ATen
    save_matmuls: bool = False  # for backward, which otherwise computes them again
    require_full_fusion: bool = False  # a function with an effect or an ATen call runs as it is
    channels_last: bool = False  # convolutions give BHWC, whatever they get


class Rule(NamedTuple):
    name: str
    lower: Callable[..., Any]  # takes the function's arguments, with nodes for tensors
    in_place: bool = False  # whether the result replaces the first argument
    takes_context: bool = False


class Changed(NamedTuple):
    """What a rule returns if it updates tensors."""

    result: Any
    updates: Sequence[tuple[Node, Node]]  # each with its new value


RULES: dict[Any, Rule] = {}


def lowers(names: str, *, takes_context: bool = False) -> Callable[[Function], Function]:
    """Each name counts in every namespace, unless it has one as a prefix; and in place too."""

    def register(function: Function) -> Function:
        for full_name in names.split():
            prefix, _, name = full_name.rpartition(".")
            dunder = name.startswith("__")
            for space in [_NAMESPACES[prefix]] if prefix else _NAMESPACES.values():
                changing = f"i{name}" if space is operator else f"{name}_"
                spellings = {name: False, f"__i{name[2:]}" if dunder else changing: True}
                for spelling, in_place in spellings.items():
                    if inspect.isroutine(getattr(space, spelling, None)):
                        RULES[getattr(space, spelling)] = Rule(
                            name, function, in_place, takes_context
                        )
        return function

    return register


def lowers_operators(*targets: Any) -> Callable[[Function], Function]:
    """For our own operators, which layers and functions call. The rule takes the context."""

    def register(function: Function) -> Function:
        for op in targets:
            name = op.name().removeprefix("mps_ops::")
            RULES[op] = RULES[getattr(torch.ops.mps_ops, name)] = Rule(name, function, False, True)
        return function

    return register


def finished(input: Node, result: Node, inplace: bool) -> Any:
    return Changed(input, [(input, result)]) if inplace else result


def axis_of(node: Node, dim: int, added: int = 0) -> int:
    rank = max(node.rank + added, 1)
    if not -rank <= operator.index(dim) < rank:
        raise ValueError(f"a tensor of shape {node.shape} has no axis {dim}")
    return dim % rank


def listed(values: Sequence[Any]) -> list[int]:
    """For arguments that come one by one, or as one sequence."""
    is_one_sequence = len(values) == 1 and isinstance(values[0], list | tuple)
    return list(map(operator.index, values[0] if is_one_sequence else values))
