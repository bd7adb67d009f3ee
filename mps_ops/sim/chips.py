"""Lists the chips that the simulator can claim to be."""

from mps_ops.runtime.device import Device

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


def metal_version(device: Device) -> int:
    """Returns the Metal version that torch compiles for, as __METAL_VERSION__ spells it."""
    return {14: 310, 15: 320}.get(device.macos_version[0], 400)
