"""A recorded call of a PyTorch function, and whether the compiler can take it."""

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
from mps_ops.runtime.causes import Cause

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
    cause: Cause = Cause.NO_RULE
    starts_a_layer: bool = False  # set only where sizes may change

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
        if self._operator and private_torch.writes_operands(self._operator):
            return True
        # No schema tells of the writes that follow.
        if name == "embedding":  # it renormalises its weight if it has a max_norm
            return bool(self.kwargs.get("max_norm") or any(self.args[3:4]))
        is_spelt_so = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
        has_flag = self.kwargs.get("inplace") or self.kwargs.get("out") is not None
        is_silent = any(part in name for part in _CHANGE_SILENTLY)
        is_known_to = is_silent or self.function in _CHANGING_OPERATORS
        return bool(is_spelt_so or has_flag or is_known_to or name.startswith("__i"))

    @property
    def _operator(self) -> private_torch.OpOverload | private_torch.OpOverloadPacket | None:
        """Returns the function if it is an operator, or else ATen's operator of the same name."""
        for found in self.function, getattr(torch.ops.aten, self.name, None):
            if isinstance(found, private_torch.OpOverload | private_torch.OpOverloadPacket):
                return found
        return None

    @property
    def only_computes(self) -> bool:
        """Says whether it is one of torch's public functions, and changes no tensor."""
        module = getattr(self.function, "__module__", None) or "torch"
        is_public = module in _PUBLIC_MODULES and not self.name.startswith("_")
        return is_public and not self.may_change_tensors

    @property
    def draws_by_layout(self) -> bool:
        """Says whether the call draws a random number for each element, in the order of memory."""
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


def is_ours(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == target.device_type


def node_for(
    tensor: Tensor,
    float_position: int = 0,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] = (),
) -> Input | Scalar:
    """Returns the tensor's node. A CPU tensor with no axes becomes one of the call's floats."""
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


def traced_sizes(numbers: Sequence[int | torch.SymInt | torch.SymBool]) -> tuple[int, ...]:
    """Returns the values that the numbers had in the call that Dynamo traced."""
    hints = [size if isinstance(size, int) else private_torch.hint_of(size) for size in numbers]
    if None in hints:
        raise Unfusable("a size depends on data")
    return tuple(hint or 0 for hint in hints)
