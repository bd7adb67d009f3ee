"""Gets an mps device for a command, or says in one sentence why there is none."""

import platform
import sys

import torch

from mps_ops import __version__, sim
from mps_ops.runtime.device import Device, current_device


class CannotRun(Exception):
    pass


def versions() -> dict[str, str]:
    return {
        "mps_ops": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": platform.platform(),
    }


def open_device() -> Device:
    if sys.platform == "darwin" and platform.machine() != "arm64":
        raise CannotRun(
            "mps_ops needs an Apple silicon Mac and an arm64 Python, but this one is for Intel."
        )
    if current_device() is None:
        try:
            sim.enable()
        except RuntimeError as error:
            raise CannotRun(str(error)) from None
    device = current_device()
    if device is not None and (unsupported_reason := device.unsupported_reason()):
        raise CannotRun(unsupported_reason)
    if device is None or not torch.backends.mps.is_available():
        raise CannotRun(
            "torch finds no Metal GPU here; a virtual machine or a sandbox may hide it."
        )
    return device
