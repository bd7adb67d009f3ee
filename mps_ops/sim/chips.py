"""Lists the chips that the simulator can claim to be."""

from mps_ops.runtime.device import Device
from mps_ops.runtime.rates import BySize, Rates

# Each runs the oldest macOS that both it and we support, which has the least forgiving compiler.
_GENERATIONS = {
    "M1": (7, (14, 0), {"": 8, " Pro": 16, " Max": 32, " Ultra": 64}),
    "M2": (8, (14, 0), {"": 10, " Pro": 19, " Max": 38, " Ultra": 76}),
    "M3": (9, (14, 0), {"": 10, " Pro": 18, " Max": 40}),
    "M4": (9, (15, 0), {"": 10, " Pro": 20, " Max": 40}),
    "M5": (10, (26, 2), {"": 10, " Pro": 16, " Max": 40}),
}
CHIPS = {
    generation + tier: Device(f"Apple {generation}{tier}", family, cores, macos, "", simulated=True)
    for generation, (family, macos, tiers) in _GENERATIONS.items()
    for tier, cores in tiers.items()
}

# An NVIDIA GPU, as our translation drives it. The sizes are its maker's, and the rest is fitted.
H100 = Rates(
    hertz=1.75e9,
    memory_bandwidth=3e12 / 132,
    last_cache_bytes=50e6 / 132,
    launch_seconds=1.3e-6,
    latency_cycles=650,
    product_cycles=BySize(3.9, 16.4),
    fragment_instructions=BySize(1.5, 9.5),
    packed_instructions=BySize(50, 0),
    sum_registers=BySize(3.8, 4.6),
    on_core_bandwidth=128,
    staging_bandwidth=25,
    cache_bandwidth=58,
    line_cycles=1.9,
    thread_registers=255,
    core_registers=65536,
    core_simdgroups=64,
    core_threadgroup_bytes=220 * 1024,
)
H200 = H100._replace(memory_bandwidth=4.2e12 / 132, last_cache_bytes=60e6 / 132)


def metal_version(device: Device) -> int:
    """Returns the Metal version that torch compiles for, as __METAL_VERSION__ spells it."""
    return {14: 310, 15: 320}.get(device.macos_version[0], 400)
