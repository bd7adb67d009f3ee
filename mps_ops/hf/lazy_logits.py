"""Stands for a head's logits in a training step, so that the model's own loss can be fused."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mps_ops import nn
from mps_ops.compiler.lowering.rules import Options
from mps_ops.compiler.trees import mapped
from mps_ops.frontend.calls import autocast_dtype, is_ours
from mps_ops.frontend.fuse import fuse_function
from mps_ops.runtime import private_torch

_PLAIN_HEADS = torch.nn.Linear, nn.Linear, nn.QuantizedLinear
_SWITCH = "call mps_ops.hf.optimize(model, fused_loss=False)"
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)
_FACTS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_mps")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
}
_BY_A_NUMBER = {
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), "mul"),
    **dict.fromkeys(("div", "__truediv__"), "div"),
}

Step = tuple[str, object]  # a method of the logits, and its one argument or None


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """The logits are head(hidden), and then the steps."""

    head: Any
    hidden: Tensor
    autocast: torch.dtype | None
    versions: tuple[int, ...]  # of the head's parameters
    steps: tuple[Step, ...] = ()

    @contextlib.contextmanager
    def as_at_the_time(self) -> Iterator[None]:
        if _versions_of(self.head) != self.versions:
            raise RuntimeError(
                "This step's loss was fused, so its logits were never stored, and the weights have "
                f"changed since. Read them before the optimizer's step, or {_SWITCH}."
            )
        with torch.autocast("mps", self.autocast, enabled=self.autocast is not None):
            yield


def _logits(head: Any, hidden: Tensor, steps: Sequence[Step]) -> Tensor:
    logits: Tensor = type(head).forward(head, hidden)
    for name, argument in steps:
        logits = logits.tanh() if name == "tanh" else getattr(logits, name)(argument)
    return logits


class LazyLogits(Tensor):
    """It defers casts, scaling and views of whole rows. Any other reader gets the real logits."""

    recipe: _Recipe
    stored: Tensor | None  # once they have been read, and may have been changed

    def __new__(cls, recipe: _Recipe, dtype: torch.dtype) -> "LazyLogits":
        shape = (*recipe.hidden.shape[:-1], recipe.head.out_features)
        options = {"dtype": dtype, "device": recipe.hidden.device}
        self: LazyLogits = private_torch.tensor_without_data(cls, shape, None, **options)
        self.recipe, self.stored = recipe, None
        return self

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _FACTS:
            with private_torch.without_torch_function():
                return function(*args, **kwargs)
        if args and isinstance(first := args[0], cls) and first.stored is None:
            if function is F.cross_entropy:
                result = first._loss(args, kwargs)
            else:
                result = first._deferred(getattr(function, "__name__", ""), args[1:], kwargs)
            if result is not None:
                return result
        real_args, real_kwargs = mapped(cls, cls._computed, (tuple(args), kwargs))
        return function(*real_args, **real_kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"{op} got the logits of a fused loss, which have no memory. Pass it logits.clone(), "
            f"or {_SWITCH}."
        )

    def _computed(self) -> Tensor:
        if self.stored is None:
            with self.recipe.as_at_the_time(), torch.enable_grad():
                self.stored = _logits(self.recipe.head, self.recipe.hidden, self.recipe.steps)
        return self.stored

    def _deferred(self, name: str, args: Sequence[Any], kwargs: Any) -> "LazyLogits | None":
        recipe, dtype, classes = self.recipe, self.dtype, self.shape[-1]
        sizes = args[0] if args and isinstance(args[0], Sequence) else args
        if kwargs:
            return None
        if name == "contiguous" and not args:
            return self
        if name in ("view", "reshape") and sizes and sizes[-1] == classes:
            hidden = recipe.hidden.reshape(*sizes[:-1], recipe.hidden.shape[-1])
            return LazyLogits(dataclasses.replace(recipe, hidden=hidden), dtype)
        if name == "__getitem__" and _takes_whole_rows(args[0], self.ndim):
            return LazyLogits(dataclasses.replace(recipe, hidden=recipe.hidden[args[0]]), dtype)
        step: Step
        if name == "float" or (name == "to" and args == (torch.float32,)):
            step, dtype = ("to", torch.float32), torch.float32
        elif name == "tanh" or (name in _BY_A_NUMBER and type(args[0]) in (int, float)):
            step = _BY_A_NUMBER.get(name, name), args[0] if args else None
        else:
            return None
        return LazyLogits(dataclasses.replace(recipe, steps=(*recipe.steps, step)), dtype)

    def _loss(self, args: Sequence[Any], kwargs: Any) -> Any:
        bound = _CROSS_ENTROPY.bind(*args, **kwargs)
        bound.apply_defaults()
        _, target, weight, average, ignored, reduce, reduction, smoothing = bound.args
        if self.ndim != 2 or target.dtype != torch.int64 or (average, reduce) != (None, None):
            return None
        recipe = self.recipe
        function = _fused(recipe.steps, ignored, reduction, smoothing)
        with recipe.as_at_the_time():
            return function(recipe.head, recipe.hidden, target, weight)


@functools.lru_cache(maxsize=64)
def _fused(
    steps: Sequence[Step], ignored: int, reduction: str, smoothing: float
) -> Callable[..., Any]:
    def loss(head: Any, hidden: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        logits = _logits(head, hidden, steps)
        return F.cross_entropy(logits, target, weight, None, ignored, None, reduction, smoothing)

    return fuse_function(loss, Options(prefer_aten_until_tuned=True))


def _takes_whole_rows(key: object, rank: int) -> bool:
    if not isinstance(key, tuple) or not all(x is ... or type(x) is slice for x in key):
        return False
    return key[-1:] == (slice(None),) or (len(key) < rank and ... not in key)


def _versions_of(head: torch.nn.Module) -> tuple[int, ...]:
    return tuple(map(private_torch.version_of, head.parameters()))


@contextlib.contextmanager
def from_head(head: Any) -> Iterator[None]:
    """Within this, a plain head returns LazyLogits."""
    has_hooks = head is not None and any(map(vars(head).get, private_torch.HOOK_TABLES))
    if type(head) not in _PLAIN_HEADS or has_hooks or "forward" in vars(head):
        yield
        return

    def forward(hidden: Tensor) -> Tensor:
        if not is_ours(hidden) or not hidden.numel():
            return _logits(head, hidden, ())
        autocast = autocast_dtype()
        recipe = _Recipe(head, hidden, autocast, _versions_of(head))
        return LazyLogits(recipe, autocast or hidden.dtype)

    vars(head)["forward"] = forward
    try:
        yield
    finally:
        vars(head).pop("forward", None)
