"""Lists the calls that ATen gets wrong on a Mac, by release, and keeps us clear of them.

All are from PyTorch's issue tracker. We have reproduced none on Apple hardware.
"""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mps_ops.runtime import private_torch
from mps_ops.runtime.tensor_meta import is_channels_last


class Bug(NamedTuple):
    issue: int
    fixed_in: str
    effect: str

    @property
    def is_present(self) -> bool:
        return torch.__version__ < self.fixed_in


TRANSPOSED_LINEAR = Bug(197796, "2.14", "aborts on a 3-D bfloat16 input and a transposed weight")
CONV_BACKWARD = Bug(193349, "2.15", "is about 30 times slower on channels_last tensors")
_POOLING = Bug(175190, "2.16", "aborts or gives wrong gradients on a channels_last input")
_BATCH_NORM = Bug(175189, "2.14", "raises or gives wrong gradients on a channels_last input")

# Each takes the gradient and then the input, and only the input's layout sets the bug off.
# Pooling in one dimension goes through the same operators.
CHANNELS_LAST_BACKWARD = {
    "avg_pool2d_backward": _POOLING,
    "_adaptive_avg_pool2d_backward": _POOLING,
    "max_pool2d_backward": _POOLING,
    "native_batch_norm_backward": _BATCH_NORM,
}

_aten = torch.library.Library("aten", "IMPL")
_unguarded = {name for name, bug in CHANNELS_LAST_BACKWARD.items() if bug.is_present}
_lock = threading.Lock()


def channels_first(tensor: Tensor) -> Tensor:
    """Unlike contiguous(), this never keeps strides that ATen reads as channels_last."""
    if is_channels_last(tensor):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def guard_channels_last_backward() -> None:
    """Makes ATen's backward kernels get contiguous copies of channels_last inputs from now on.

    We cannot see where a model sends our results, so this acts in the dispatcher, on every model.
    """
    with _lock:
        for name in tuple(_unguarded):
            op = getattr(torch.ops.aten, name).default
            if op.has_kernel_for_dispatch_key(torch.DispatchKey.MPS):  # a benchmark may only plan
                wrap_mps_kernel(_aten, name, _on_contiguous_copies)
                _unguarded.remove(name)


def _on_contiguous_copies(
    kernel: Callable[..., Any], grad: Tensor, input: Tensor, *args: object
) -> object:
    if not is_channels_last(input):
        return kernel(grad, input, *args)
    results = kernel(grad.contiguous(), channels_first(input), *args)
    grad_input, *others = results if isinstance(results, tuple) else (results,)
    if grad_input is not None:  # a compiled graph counts on the layout that ATen would give
        grad_input = grad_input.contiguous(memory_format=torch.channels_last)
    return (grad_input, *others) if others else grad_input


def wrap_mps_kernel(
    library: torch.library.Library, name: str, wrapper: Callable[..., object]
) -> None:
    """While `library` lives, calls of this aten operator go to `wrapper(kernel, *arguments)`."""
    op = getattr(torch.ops.aten, name).default
    kernel = torch.library.get_kernel(op, "MPS")

    @private_torch.hidden_from_dynamo
    def wrapped(keys: torch.DispatchKeySet, *args: object) -> object:
        return wrapper(functools.partial(kernel.call_boxed, keys), *args)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(op, wrapped, "MPS", with_keyset=True, allow_override=True)
