"""Simulates Metal off a Mac, with a virtual mps device that executes shader source on the CPU."""

import sys

__all__ = ["enable"]


def enable(chip: str = "M1", checked: bool = False) -> None:
    """Makes device="mps" work off a Mac. On a Mac, does nothing.

    Call it before torch looks for a device. With `checked`, a kernel raises on a bad access, a race
    or a skipped barrier. A later call may change the chip or the checks.
    """
    if sys.platform != "darwin":
        from mps_ops.sim import startup

        startup.enable(chip, checked)
