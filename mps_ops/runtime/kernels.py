"""Compiles each kernel once, and trusts it only after it has passed its self-test."""

import os
import threading
import time
import warnings

import torch

from mps_ops import _C
from mps_ops.runtime import self_test_results, self_tests, settings
from mps_ops.runtime.device import required_device
from mps_ops.runtime.plan import Kernel

_handles: dict[Kernel, int] = {}
_disabled: dict[Kernel, str] = {}  # with the reason
_lock = threading.RLock()


def is_usable(kernel: Kernel) -> bool:
    if kernel in _handles:
        return True
    with _lock:
        is_new = kernel not in _handles and kernel not in _disabled
        if is_new:
            _admit(kernel)
    if kernel in _handles:
        return True
    complaint = (
        f"mps_ops disabled kernel {kernel.name} on {required_device().name}. Please report this "
        f"message with the output of `mps-ops doctor --json`. The kernel {_disabled[kernel]}"
    )
    if settings.is_strict():
        raise RuntimeError(complaint)
    if is_new:
        warnings.warn(complaint, RuntimeWarning, stacklevel=1)
    return False


def handle_of(kernel: Kernel) -> int:
    return _handles[kernel]


def forget_all() -> None:
    """Drops every kernel and plan, because the device or the way it compiles has changed."""
    with _lock:
        _handles.clear()
        _disabled.clear()
        _C.clear_plan_cache()


def compile_kernel(kernel: Kernel) -> int:
    settings.debug(settings.SOURCE, f"source of {kernel.name}:\n{kernel.source}")
    start = time.perf_counter()
    try:
        handle = _C.compile_kernel(kernel.source, kernel.name)
    except RuntimeError as error:
        if str(error).endswith("torch has logged the reason"):
            _raise_compiler_message(kernel)
        raise
    milliseconds = 1e3 * (time.perf_counter() - start)
    settings.debug(settings.CHOICES, f"compiled {kernel.name} in {milliseconds:.0f} ms")
    return handle


def _raise_compiler_message(kernel: Kernel) -> None:
    """Before torch 2.13 the C interface drops the message, but the Python one keeps it."""
    try:
        getattr(torch.mps.compile_shader(kernel.source), kernel.name)
    except SyntaxError as error:
        raise RuntimeError(f"mps_ops: compilation failed: {error}") from None


def run_self_test(kernel: Kernel) -> str | None:
    """Compiles and tests the kernel afresh, and stores the result. Returns its fault."""
    try:
        fault = self_tests.find_fault(kernel, compile_kernel(kernel))
    except RuntimeError as error:
        return str(error)
    self_test_results.store(kernel, self_test_results.SelfTestResult(fault))
    return fault


def _admit(kernel: Kernel) -> None:
    # Only a pass or a wrong value is stored. An error may not last, so the next process retries.
    try:
        result = self_test_results.load(kernel)
        if result is None or result.fault is None:
            with self_tests.blamed_on_kernel():
                handle = compile_kernel(kernel)
        if result is None:
            result = self_test_results.SelfTestResult(self_tests.find_fault(kernel, handle))
            self_test_results.store(kernel, result)
    except self_tests.KernelError as error:
        _disabled[kernel] = f"could not be compiled and run: {error}"
        return
    if result.fault is None:
        _handles[kernel] = handle
    else:
        remedy = f"To try it again, delete {self_test_results.path_of(kernel)}"
        _disabled[kernel] = f"gave a wrong result: {result.fault}. {remedy}"


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
