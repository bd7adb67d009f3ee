"""What a function is given while it is traced, in place of its tensors and floats."""

import operator
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from mps_ops.frontend.calls import Ref
from mps_ops.runtime import private_torch

if TYPE_CHECKING:
    from mps_ops.frontend.tracing.tracer import Tracer

KEPT_FROM_A_TRACE = (
    "fuse: a function has stored something that it computed while it was traced, and that has no "
    "values. Return it instead, or store it outside the fused function."
)

tracing_threads: set[int] = set()


def is_tracing() -> bool:
    return bool(tracing_threads) and threading.get_ident() in tracing_threads


class Untraceable(BaseException):
    """The whole function must run as ATen. No Exception, lest the function catch it."""


class DependsOnData(RuntimeError):
    def __init__(self, how: str) -> None:
        super().__init__(
            f"fuse: control flow cannot depend on data, but the function reads a tensor's value "
            f"with {how}. Use torch.where, or move that part out of the fused function."
        )


@dataclass
class Traced:
    """What the tracer knows of a placeholder. Its own attributes are the function's to use."""

    tracer: "Tracer"
    ref: Ref
    kind: type  # of the value that it stands for
    value: float | None = None  # a float's, unless it came from a tensor


def state_of(placeholder: object) -> Traced:
    state: Traced = object.__getattribute__(placeholder, "__dict__")["state"]
    return state


class Placeholder(torch.Tensor):
    """It has a shape, strides, a dtype and a device, but no values."""

    __torch_function__ = private_torch.no_torch_function  # type: ignore[assignment]

    @classmethod
    def like(
        cls, model: Any, state: Traced, device: torch.device, requires_grad: bool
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

    def __getattribute__(self, name: str) -> Any:
        """A real tensor may have attributes of its own, and anyone may add a method to Tensor."""
        member = getattr(torch.Tensor, name, _MISSING)
        is_foreign = member is _MISSING or name == "__dict__" or _is_patched(member)
        if is_foreign and is_tracing():
            raise Untraceable(f"it reads a tensor's .{name}")
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise Untraceable(f"it sets a tensor's .{name}")

    @classmethod
    def __torch_dispatch__(cls, function: Any, *args: Any, **kwargs: Any) -> NoReturn:  # type: ignore[override]
        if is_tracing():
            raise Untraceable(f"it reaches {function} in a way that cannot be recorded")
        raise RuntimeError(KEPT_FROM_A_TRACE)


_MISSING = object()


def _is_patched(member: object) -> bool:
    function = member.fget if isinstance(member, property) else member
    if not isinstance(function, types.FunctionType):
        return False
    return not function.__globals__.get("__name__", "").startswith("torch.")


class Number:
    """A float that may differ in the next call. If its value is read, the trace is tied to it."""

    def __init__(self, state: Traced) -> None:
        self.state = state

    __class__ = property(lambda self: float)

    @classmethod
    def __torch_function__(
        cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """It lets torch's argument parsers take one. The tracer, which is a mode, comes first."""
        raise RuntimeError(KEPT_FROM_A_TRACE)

    def __float__(self) -> float:
        if self.state.value is None:
            raise DependsOnData(".item()")
        self.state.tracer.reads_floats = True
        return self.state.value

    def __getattr__(self, name: str) -> Any:
        if not hasattr(float, name):
            raise AttributeError(name)
        return getattr(self.__float__(), name)


def is_number(value: Any) -> bool:
    return type(value) is Number


def _arithmetic(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if not all(isinstance(each, int | float) for each in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        return self.state.tracer.calculate(function, operands)

    return method


def _by_value(name: str) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if any(isinstance(each, torch.Tensor) for each in others):
            return NotImplemented
        return getattr(self.__float__(), name)(
            *(each.__float__() if is_number(each) else each for each in others)
        )

    return method


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow":
    setattr(Number, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(Number, f"__r{_name}__", _arithmetic(getattr(operator, _name), is_reflected=True))
for _name in "neg", "pos", "abs":
    setattr(Number, f"__{_name}__", _arithmetic(getattr(operator, _name)))
for (
    _name
) in "eq ne lt le gt ge bool int hash round trunc floor ceil format repr str divmod".split():
    setattr(Number, f"__{_name}__", _by_value(f"__{_name}__"))
