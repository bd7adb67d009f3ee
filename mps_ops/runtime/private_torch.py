"""Every private name of torch's that the product uses, so that an upgrade breaks one file."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import is_grad_enabled, is_inference_mode_enabled
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable[..., Any])
OpOverload = torch._ops.OpOverload

# And below the tracking of views: if stock returns one, autograd would forbid writing to it.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
_immediately_below_autograd = torch._C._AutoDispatchBelowAutograd
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
_functorch_is_active = torch._C._are_functorch_transforms_active


def transform_is_active() -> bool:
    """Whether torch.func or forward mode is at work. Both go on under no_grad."""
    return forward_ad._current_level >= 0 or _functorch_is_active()


def without_dispatch_key(name: str) -> Callable[[], AbstractContextManager[None]]:
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))
    return lambda: torch._C._ExcludeDispatchKeyGuard(keys)


def bare_call(op: OpOverload) -> Callable[..., Any]:
    """The operator without the Python frame of OpOverload.__call__."""
    return op._op


def fast_call(op: OpOverload) -> Callable[..., torch.Tensor]:
    """The operator, skipping our Python autograd kernel when no derivative can be wanted."""
    bare = op._op

    def call(*args: Any) -> Any:
        if is_grad_enabled() or is_dynamo_compiling():
            return op(*args)
        if is_inference_mode_enabled() or forward_ad._current_level >= 0 or _functorch_is_active():
            return bare(*args)
        # It acts from its making to its end. `with` would add a tenth to the whole call.
        guard = _immediately_below_autograd()
        try:
            return bare(*args)
        finally:
            del guard

    return call


def argument_types(op: OpOverload) -> list[Any]:
    return [argument.real_type for argument in op._schema.arguments]


def argument_defaults(op: OpOverload) -> tuple[Any, ...]:
    return tuple(argument.default_value for argument in op._schema.arguments)


def hidden_from_dynamo(function: Function) -> Function:
    """Keeps torch.compile out of a callback, without the seconds it takes to import Dynamo."""
    frames: Any = eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def padding_for_pad(layer: torch.nn.Conv1d | torch.nn.Conv2d) -> list[int]:
    """The layer's padding, in the order of F.pad."""
    return layer._reversed_padding_repeated_twice


def output_padding_for(
    layer: torch.nn.ConvTranspose2d, input: torch.Tensor, output_size: list[int] | None
) -> list[int]:
    window: Any = layer.stride, layer.padding, layer.kernel_size, 2, layer.dilation
    return layer._output_padding(input, output_size, *window)
