"""Carries exceptions around torch's C interface, which would reduce them to a code."""

import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from mps_ops import _C
from mps_ops.runtime import private_torch
from mps_ops.runtime.keys import DTYPE_CODES

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_kept = threading.local()


def keeping_errors(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wraps a function that the executor calls, so that the executor can raise what it raised."""

    @private_torch.hidden_from_dynamo
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            _kept.error = error
            raise

    return call


@private_torch.hidden_from_dynamo
def _raise_kept_error() -> None:
    # A local name for the error would make a cycle, which would keep the call's tensors alive.
    if hasattr(_kept, "error"):
        raise vars(_kept).pop("error")


@private_torch.hidden_from_dynamo
def _repeat_allocation(shape: list[int], strides: list[int], dtype_code: int) -> None:
    """Repeats an allocation that has failed, so that torch raises its own error."""
    dtype = next(dtype for dtype, code in DTYPE_CODES.items() if code == dtype_code)
    torch.empty_strided(shape, strides, dtype=dtype, device="mps")


_C.set_error_sources(_raise_kept_error, _repeat_allocation)
