"""Implements enable() off a Mac."""

import threading
import warnings
from dataclasses import replace

from mps_ops.runtime import kernels
from mps_ops.runtime.device import current_device, set_device
from mps_ops.sim import aten_checks, build, executor, toolchain, virtual_device
from mps_ops.sim.chips import CHIPS

_lock = threading.Lock()


def enable(chip: str, checked: bool) -> None:
    if chip not in CHIPS:
        raise ValueError(f"unknown chip {chip!r}; expected one of {', '.join(CHIPS)}")
    if checked and toolchain.clang() is None:
        message = "without a clang, most of the strict pass is skipped: pip install ziglang"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    with _lock:
        virtual_device.install()
        # A self-test's result holds for one build of the simulator only, and never for a Mac.
        build_id = toolchain.digest([build.native_library().name, toolchain.stand_in_digest()])
        device = replace(CHIPS[chip], macos_build=f"simulator {build_id}")
        if (device, checked) != (current_device(), executor.checked):
            set_device(device)
            executor.checked = checked
            aten_checks.install()
            kernels.forget_all()
            virtual_device.forget_chip()
