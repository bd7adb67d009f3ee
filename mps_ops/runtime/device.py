"""Describes the GPU behind device="mps"."""

from dataclasses import dataclass, replace

from mps_ops import _C
from mps_ops.runtime.rates import APPLE_RATES, Rates

OLDEST_FAMILY = 7
OLDEST_MACOS = 14


@dataclass(frozen=True)
class Device:
    name: str
    family: int  # 7 is Apple7, the M1
    cores: int
    macos_version: tuple[int, ...]
    macos_build: str
    max_threads_per_threadgroup: int = 1024
    max_threadgroup_bytes: int = 32 * 1024
    max_buffer_bytes: int = 2**32
    simulated: bool = False
    foreign_rates: Rates | None = None  # for a GPU that is not Apple's

    @property
    def rates(self) -> Rates:
        nearest = min(max(self.family, OLDEST_FAMILY), max(APPLE_RATES))
        return self.foreign_rates or APPLE_RATES[nearest]

    @property
    def has_fixed_registers(self) -> bool:
        """M1 and M2 give a thread 128 at most. From M3 on, registers are taken from a cache."""
        return self.family < 9

    def describe(self) -> str:
        kind = "simulated on the CPU" if self.simulated else "real GPU"
        macos = ".".join(map(str, self.macos_version))
        return f"{self.name}, {self.cores} cores, macOS {macos} ({kind})"

    def unsupported_reason(self) -> str | None:
        """Returns why our kernels cannot run on this device, or None if they can."""
        if self.macos_version[0] < OLDEST_MACOS:
            return (
                f"mps_ops needs macOS {OLDEST_MACOS} or newer, "
                f"but this is macOS {self.macos_version[0]}."
            )
        return None


_current: Device | None = None


def current_device() -> Device | None:
    global _current
    if _current is None and (facts := _C.device_facts()) is not None:
        found = Device(**facts)
        _current = replace(found, cores=found.cores or 8)  # a virtual machine does not say
    return _current


def required_device() -> Device:
    device = current_device()
    if device is None:
        raise RuntimeError("mps_ops found no Apple GPU; off a Mac, call mps_ops.sim.enable() first")
    return device


def set_device(device: Device) -> None:
    global _current
    _current = device
