"""Compiles each kernel once, and trusts it only after it has passed its trial."""

import os
import threading
import time
import warnings

import torch

from mps_ops import _C
from mps_ops.runtime import settings, trials, verdicts
from mps_ops.runtime.device import required_device
from mps_ops.runtime.plan import Kernel

_handles: dict[Kernel, int] = {}
_set_aside: dict[Kernel, str] = {}  # with the reason
_lock = threading.RLock()


def is_usable(kernel: Kernel) -> bool:
    if kernel in _handles:
        return True
    with _lock:
        is_new = kernel not in _handles and kernel not in _set_aside
        if is_new:
            _admit(kernel)
    if kernel in _handles:
        return True
    complaint = (
        f"mps_ops set aside kernel {kernel.name} on {required_device().name}. Please report this "
        f"message with the output of `mps-ops doctor --json`. The kernel {_set_aside[kernel]}"
    )
    if settings.is_strict():
        raise RuntimeError(complaint)
    if is_new:
        warnings.warn(complaint, RuntimeWarning, stacklevel=1)
    return False


def handle_of(kernel: Kernel) -> int:
    return _handles[kernel]


def forget_all() -> None:
    """For when the device, or the way it compiles, has changed."""
    with _lock:
        _handles.clear()
        _set_aside.clear()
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


def run_trial(kernel: Kernel) -> str | None:
    """Compiles and tries the kernel afresh, and replaces its stored verdict. Returns its fault."""
    try:
        fault = trials.find_fault(kernel, compile_kernel(kernel))
    except RuntimeError as error:
        return str(error)
    verdicts.store(kernel, verdicts.Verdict(fault))
    return fault


def _admit(kernel: Kernel) -> None:
    # Only verdicts on results are stored. An error may pass, so the next process tries again.
    try:
        verdict = verdicts.load(kernel)
        if verdict is None or verdict.fault is None:
            with trials.blamed_on_kernel():
                handle = compile_kernel(kernel)
        if verdict is None:
            verdict = verdicts.Verdict(trials.find_fault(kernel, handle))
            verdicts.store(kernel, verdict)
    except trials.KernelError as error:
        _set_aside[kernel] = f"could not be compiled and run: {error}"
        return
    if verdict.fault is None:
        _handles[kernel] = handle
    else:
        remedy = f"To try it again, delete {verdicts.path_of(kernel)}"
        _set_aside[kernel] = f"gave a wrong result: {verdict.fault}. {remedy}"


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
