"""A recorded call of a PyTorch function, and whether the engine can take it."""

import enum
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mps_ops.compiler.ir.nodes import Input, Scalar, Unfusable
from mps_ops.compiler.lowering.promotion import require_dtype
from mps_ops.compiler.lowering.rules import RULES
from mps_ops.compiler.scheduling.schedule import target
from mps_ops.compiler.trees import leaves, mapped
from mps_ops.runtime import private_torch

_CHANGING_OPERATORS = {
    getattr(operator, f"i{name}")
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()
}
_CHANGE_SILENTLY = ("setitem", "batch_norm", "instance_norm", "embedding_bag", "backward")
_PUBLIC_MODULES = (
    "torch",
    "torch.functional",
    "torch.nn.functional",
    private_torch.nn_functions.__name__,
)


@dataclass(frozen=True)
class Ref:
    """A value of the function: one of its inputs, or a call's result."""

    slot: int


class Role(enum.Enum):
    FUSABLE = enum.auto()
    PYTHON = enum.auto()  # on sizes, numbers or tuples: it goes wherever its arguments are
    ATEN = enum.auto()


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Ref
    role: Role = Role.ATEN
    reason: str | None = None  # given if it is to show as a fallback

    @property
    def name(self) -> str:
        return name_of(self.function)

    @property
    def reads(self) -> list[Ref]:
        return leaves(Ref, (self.args, self.kwargs))

    @property
    def may_change_tensors(self) -> bool:
        name, rule = self.name, RULES.get(self.function)
        if rule and (
            rule.in_place
            or (True in self.args[1:] and "inplace" in inspect.signature(rule.lower).parameters)
        ):
            return True
        if name == "embedding":  # it renormalises its weight if it has a max_norm
            return bool(self.kwargs.get("max_norm") or any(self.args[3:4]))
        is_spelt_so = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
        has_flag = self.kwargs.get("inplace") or self.kwargs.get("out") is not None
        is_known_to = self.function in _CHANGING_OPERATORS or any(
            each in name for each in _CHANGE_SILENTLY
        )
        return bool(is_spelt_so or has_flag or is_known_to or name.startswith("__i"))

    @property
    def only_computes(self) -> bool:
        """torch's public functions do, but for those that say that they work in place."""
        module = getattr(self.function, "__module__", None) or "torch"
        is_public = module in _PUBLIC_MODULES and not self.name.startswith("_")
        return is_public and not self.may_change_tensors

    @property
    def draws_by_layout(self) -> bool:
        """Whether it gives each element a random number, in the order of the argument's memory."""
        packet = getattr(torch.ops.aten, self.name, None)
        if not isinstance(packet, private_torch.OpOverloadPacket):
            return self.name == "gumbel_softmax"
        tags = (tag for name in packet.overloads() for tag in getattr(packet, name).tags)
        return "attention" not in self.name and torch.Tag.nondeterministic_seeded in tags

    def arguments(self, values: Mapping[int, Any] | Sequence[Any]) -> tuple[Any, Any]:
        args, kwargs = mapped(Ref, lambda ref: values[ref.slot], (self.args, self.kwargs))
        return args, kwargs


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", function)).removesuffix(".default")


def is_ours(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == target.device_type


def node_for(
    tensor: Tensor, float_position: int = 0, shape: Any = None, strides: Any = None
) -> Input | Scalar:
    """A CPU tensor of no axes joins the call's floats."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise Unfusable("a tensor is sparse, nested or lazily negated")
    if is_ours(tensor):
        shape, strides = (tensor.shape, tensor.stride()) if shape is None else (shape, strides)
        return Input(tuple(shape), require_dtype(tensor.dtype), tuple(strides), ())
    if not tensor.is_cpu or tensor.dim() or tensor.requires_grad or tensor.is_complex():
        raise Unfusable(f"it has a tensor of shape {tuple(tensor.shape)} on {tensor.device}")
    return Scalar((), tensor.dtype, (), (), position=float_position, is_tensor=True)


def autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("mps") if torch.is_autocast_enabled("mps") else None


def traced_sizes(numbers: Sequence[Any]) -> tuple[int, ...]:
    """As they were in the call that Dynamo traced."""
    hints = [each if isinstance(each, int) else private_torch.hint_of(each) for each in numbers]
    if None in hints:
        raise Unfusable("a size depends on data")
    return tuple(each or 0 for each in hints)
