"""Defines the placeholders that a traced function gets in place of its tensors and floats."""

import operator
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn, TypeGuard

import torch

from mps_ops.frontend.calls import Ref
from mps_ops.frontend.tracing.guards import MISSING
from mps_ops.runtime import private_torch

if TYPE_CHECKING:
    from mps_ops.compiler.ir.nodes import Node
    from mps_ops.frontend.tracing.tracer import Tracer

KEPT_FROM_A_TRACE = (
    "fuse: a function has stored something that it computed while it was traced, and that has no "
    "values. Return it instead, or store it outside the fused function."
)

tracing_threads: set[int] = set()


def is_tracing() -> bool:
    return bool(tracing_threads) and threading.get_ident() in tracing_threads


class Untraceable(BaseException):
    """Sends the whole function to ATen. It is a BaseException, so `except Exception` misses it."""


class DependsOnData(RuntimeError):
    def __init__(self, how: str) -> None:
        super().__init__(
            f"fuse: control flow cannot depend on data, but the function reads a tensor's value "
            f"with {how}. Use torch.where, or move that part out of the fused function."
        )


@dataclass
class Traced:
    """Holds the tracer's data on a placeholder, apart from the attributes that user code sees."""

    tracer: "Tracer"
    ref: Ref
    kind: type  # the type of the real value
    value: float | None = None  # a float's value; None if it came from a tensor


def state_of(placeholder: object) -> Traced:
    state: Traced = object.__getattribute__(placeholder, "__dict__")["state"]
    return state


class Placeholder(torch.Tensor):
    """Stands in for a tensor. It has a shape, strides, a dtype and a device, but no data."""

    __torch_function__ = private_torch.no_torch_function  # type: ignore[assignment]

    @classmethod
    def like(
        cls, model: "torch.Tensor | Node", state: Traced, device: torch.device, requires_grad: bool
    ) -> "Placeholder":
        strides = model.stride() if isinstance(model, torch.Tensor) else model.strides
        made: Placeholder = private_torch.tensor_without_data(
            cls,
            model.shape,
            strides,
            dtype=model.dtype,
            device=device,
            requires_grad=requires_grad
            and (model.dtype.is_floating_point or model.dtype.is_complex),
        )
        object.__setattr__(made, "state", state)
        return made

    def __getattribute__(self, name: str) -> object:
        """Stops the trace at an instance attribute, or at a method patched onto Tensor."""
        member = getattr(torch.Tensor, name, MISSING)
        is_foreign = member is MISSING or name == "__dict__" or _is_patched(member)
        if is_foreign and is_tracing() and state_of(self).tracer.watches_attributes:
            raise Untraceable(f"it reads a tensor's .{name}")
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise Untraceable(f"it sets a tensor's .{name}")

    @classmethod
    def __torch_dispatch__(cls, function: object, *args: object, **kwargs: object) -> NoReturn:  # type: ignore[override]
        if is_tracing():
            raise Untraceable(f"it reaches {function} in a way that cannot be recorded")
        raise RuntimeError(KEPT_FROM_A_TRACE)


def _is_patched(member: object) -> bool:
    function = member.fget if isinstance(member, property) else member
    if not isinstance(function, types.FunctionType):
        return False
    return not function.__globals__.get("__name__", "").startswith("torch.")


class Number:
    """Stands in for a float that may vary by call. Reading its value specializes the trace."""

    def __init__(self, state: Traced) -> None:
        self.state = state

    __class__ = property(lambda self: float)

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        """Makes PyTorch's argument parser accept a Number. In a trace, the mode runs instead."""
        raise RuntimeError(KEPT_FROM_A_TRACE)

    def __float__(self) -> float:
        if self.state.value is None:
            raise DependsOnData(".item()")
        self.state.tracer.reads_floats = True
        return self.state.value

    def __getattr__(self, name: str) -> object:
        if not hasattr(float, name):
            raise AttributeError(name)
        return getattr(self.__float__(), name)


def is_number(value: object) -> TypeGuard[Number]:
    return type(value) is Number


def _arithmetic(
    function: Callable[..., object], is_reflected: bool = False
) -> Callable[..., object]:
    def method(self: Number, *others: object) -> object:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        return self.state.tracer.calculate(function, operands)

    return method


def _by_value(name: str) -> Callable[..., object]:
    def method(self: Number, *others: object) -> object:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        return getattr(self.__float__(), name)(
            *(other.__float__() if is_number(other) else other for other in others)
        )

    return method


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow":
    setattr(Number, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(Number, f"__r{_name}__", _arithmetic(getattr(operator, _name), is_reflected=True))
for _name in "neg", "pos", "abs":
    setattr(Number, f"__{_name}__", _arithmetic(getattr(operator, _name)))
_READS_VALUE = "eq ne lt le gt ge bool int hash round trunc floor ceil format repr str divmod"
for _name in _READS_VALUE.split():
    setattr(Number, f"__{_name}__", _by_value(f"__{_name}__"))
