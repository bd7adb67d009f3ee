"""With checks on, an ATen call that is known to fail on a Mac with this torch raises here too."""

import functools
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from mps_ops.runtime import aten_bugs, private_torch
from mps_ops.runtime.aten_bugs import Bug, wrap_mps_kernel
from mps_ops.runtime.tensor_meta import is_channels_last
from mps_ops.sim import executor

Result = TypeVar("Result")

_lasting = torch.library.Library("aten", "IMPL")
_while_checked: list[torch.library.Library] = []  # Freeing a library unregisters its kernels.


def install() -> None:
    """Registers or removes the checks. Call it after each change of `executor.checked`."""
    _watch_backward()
    if not executor.checked:
        _while_checked.clear()
    elif not _while_checked:
        library = torch.library.Library("aten", "IMPL")
        _while_checked.append(library)
        for key in "MPS", "AutogradMPS":
            library.impl("linear", _linear, key)
        wrap_mps_kernel(library, "convolution", _convolution)
        wrap_mps_kernel(library, "convolution_backward", _convolution_backward)


@functools.cache
def _watch_backward() -> None:
    """Registers the checks that are never removed, as aten_bugs wraps them like a Mac's kernels."""
    _lasting.impl("max_pool2d_backward", _max_pool2d_backward, "MPS")
    for name in aten_bugs.CHANNELS_LAST_BACKWARD:
        wrap_mps_kernel(_lasting, name, functools.partial(_backward, name))


def _refuse(name: str, bug: Bug) -> None:
    if executor.checked and bug.is_present:
        raise RuntimeError(
            f"on a Mac with torch {torch.__version__}, stock's {name} {bug.effect} "
            f"(pytorch#{bug.issue}, fixed in {bug.fixed_in})"
        )


def _backward(
    name: str, kernel: Callable[..., Result], grad: Tensor, input: Tensor, *args: object
) -> Result:
    if is_channels_last(input):
        _refuse(name, aten_bugs.CHANNELS_LAST_BACKWARD[name])
    return kernel(grad, input, *args)


@private_torch.hidden_from_dynamo
def _max_pool2d_backward(grad: Tensor, input: Tensor, *window: object) -> Any:
    """Implements an operator that only MPS has, so there is no CPU kernel to borrow."""
    aten = torch.ops.aten
    defaults = private_torch.argument_defaults(aten.max_pool2d_backward.default)
    window += defaults[2 + len(window) :]
    _, indices = aten.max_pool2d_with_indices(input, *window)
    return aten.max_pool2d_with_indices_backward(grad, input, *window, indices)


@private_torch.hidden_from_dynamo
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    is_real = type(input) in (Tensor, torch.nn.Parameter)  # A fake tensor is only being traced.
    is_batched = is_real and input.dtype == torch.bfloat16 and input.dim() > 2
    is_matrix = weight.dim() == 2 and weight.layout == torch.strided
    if is_batched and is_matrix and weight.stride(0) == 1 and not weight.is_contiguous():
        _refuse("linear", aten_bugs.TRANSPOSED_LINEAR)
    return torch.ops.aten.linear.default.decompose(input, weight, bias)


def _convolution(kernel: Callable[..., Result], *args: Any) -> Result:
    input, weight, _, _, _, _, transposed, *_ = args
    if transposed:  # A Mac runs it as the gradient of a convolution's input.
        _refuse_if_slow("transposed convolution", input, weight)
    return kernel(*args)


def _convolution_backward(kernel: Callable[..., Result], *args: Any) -> Result:
    _refuse_if_slow("convolution_backward", *args[:3])
    return kernel(*args)


def _refuse_if_slow(name: str, *operands: Tensor) -> None:
    """Refuses only our own calls. The result is slow but right, so a user's call goes through."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if any(map(is_channels_last, operands)) and "mps_ops.families.conv.reference" in callers:
        _refuse(name, aten_bugs.CONV_BACKWARD)
