"""How fast the simulator multiplies, on one core. Run: python -m benchmarks.simulator_speed"""

import timeit

import torch

import mps_ops
from mps_ops.codegen.assembly import METAL_TYPES

_SIDE = 512


def rate(dtype: torch.dtype) -> float:
    """GFLOP/s, from the best of several runs."""
    x, w = torch.randn(2, _SIDE, _SIDE).to("mps", dtype)
    times = timeit.repeat(lambda: mps_ops.functional.linear(x, w).cpu(), number=1, repeat=7)
    return 2 * _SIDE**3 / min(times) / 1e9


if __name__ == "__main__":
    for checked in False, True:
        mps_ops.sim.enable(checked=checked)
        rates = ", ".join(f"{name} {rate(dtype):.2f}" for dtype, name in METAL_TYPES.items())
        print(f"GFLOP/s, checked={checked}: {rates}")
