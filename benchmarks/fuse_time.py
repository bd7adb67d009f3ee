"""Host time of fuse: a first call, and a cached one. Run: python -m benchmarks.fuse_time"""

import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from unittest import mock

import torch

import mps_ops
from benchmarks.fusion_cases import CASES
from benchmarks.host_time import launches_skipped
from mps_ops.runtime import kernels
from mps_ops.runtime.plan import Kernel


def _tiny_operands(name: str) -> list[torch.Tensor]:
    def shrunk(size: int) -> int:
        return {320: 32, 1: 1}.get(size, 4)

    case = CASES[name]
    return case._replace(shapes=[tuple(map(shrunk, shape)) for shape in case.shapes]).operands(
        "mps"
    )


def _six_eager_ops(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return ((x * y + x).sigmoid() * y - x).relu()


@torch.no_grad()
def measure(name: str) -> str:
    """The first call is the process's first. It traces, plans and writes the Metal text."""
    operands, fused = _tiny_operands(name), mps_ops.fuse(CASES[name].function)
    admitting = [0.0]

    def timed_admission(kernel: Kernel, admit: Callable[[Kernel], None] = kernels._admit) -> None:
        kernel.source  # noqa: B018  (writing it counts)
        start = time.perf_counter()
        admit(kernel)  # the shader compiler, and the self-test
        admitting[0] += time.perf_counter() - start

    with mock.patch.object(kernels, "_admit", timed_admission):
        start = time.perf_counter()
        fused(*operands)
        first = time.perf_counter() - start - admitting[0]

    x, y = torch.randn(2, 2, 4)
    calls = {"ours": lambda: fused(*operands), "eager": lambda: _six_eager_ops(x, y)}
    with launches_skipped():
        rounds = [
            {key: timeit.timeit(call, number=200) / 200 for key, call in calls.items()}
            for _ in range(50)
        ]
    ours, eager = (min(times[key] for times in rounds) for key in calls)
    return f"| {name} | {1e3 * first:.0f} | {1e6 * ours:.1f} | {ours / eager:.2f}x |"


if __name__ == "__main__":
    if sys.argv[1:]:
        mps_ops.sim.enable()
        torch.set_num_threads(1)
        print(measure(sys.argv[1]))
    else:
        print(
            "| Work | First call, ms | Cached call, microseconds | Over six eager ops |\n"
            + "|---" * 4
            + "|",
            flush=True,
        )
        for name in CASES:
            subprocess.run([sys.executable, "-m", "benchmarks.fuse_time", name], check=True)
