"""Host time of a cached call, and memory over many shapes. Run: python -m benchmarks.host_time

Off a Mac, each launch goes through the simulator's shim and then does nothing. On a Mac the times
include Metal's encoding.
"""

import contextlib
import functools
import resource
import sys
import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F

import mps_ops
from mps_ops import _C
from mps_ops.runtime.device import required_device

_MODES: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "with gradients": torch.enable_grad,
}
_BASELINE = "F.linear on the CPU"
_MODULE_BASELINE = "nn.Linear on the CPU"


def launches_skipped() -> contextlib.AbstractContextManager[None]:
    if sys.platform == "darwin":
        return contextlib.nullcontext()
    from mps_ops.sim import executor

    return executor.kernels_skipped()


def time_calls() -> None:
    on_cpu = [torch.randn(shape, requires_grad=True) for shape in ((2, 4), (4, 4), (4,))]
    on_mps = [tensor.detach().to("mps").requires_grad_() for tensor in on_cpu]
    calls = {
        _BASELINE: functools.partial(F.linear, *on_cpu),
        "mps_ops.functional.linear": functools.partial(mps_ops.functional.linear, *on_mps),
        "torch.ops.mps_ops.linear": functools.partial(torch.ops.mps_ops.linear, *on_mps),
        _MODULE_BASELINE: functools.partial(torch.nn.Linear(4, 4), on_cpu[0]),
        "mps_ops.nn.Linear": functools.partial(mps_ops.nn.Linear(4, 4, device="mps"), on_mps[0]),
    }
    for call in calls.values():
        call()

    best = {(name, mode): float("inf") for name in calls for mode in _MODES}
    with launches_skipped():
        for _ in range(50):
            for name, mode in best:
                with _MODES[mode]():
                    best[name, mode] = min(best[name, mode], timeit.timeit(calls[name], number=200))

    print(f"{'microseconds, and ratio':28}" + "".join(f"{mode:>18}" for mode in _MODES))
    for name in calls:
        baseline = _MODULE_BASELINE if "nn." in name else _BASELINE
        cells = (
            f"{best[name, mode] / 200 * 1e6:11.2f}{best[name, mode] / best[baseline, mode]:6.2f}x"
            for mode in _MODES
        )
        print(f"{name:28}{''.join(cells)}")


@torch.inference_mode()
def measure_memory() -> None:
    x = torch.randn(250, 401, device="mps")
    shapes = [(m, k) for m in range(1, 251) for k in range(1, 401)]
    unit = 1 if sys.platform == "darwin" else 1024
    print(f"\n{'distinct shapes':>15}{'peak MB':>10}{'plans held':>12}")
    with launches_skipped():
        for count, (m, k) in enumerate(shapes, start=1):
            mps_ops.functional.linear(x[:m, :k], x[:4, :k])
            if count % 20_000 == 0:
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
                print(f"{count:15}{peak:10.1f}{_C.plan_cache_statistics()['plans']:12}")


if __name__ == "__main__":
    mps_ops.sim.enable()
    torch.set_num_threads(1)
    print(f"{required_device().describe()}; torch {torch.__version__}\n")
    time_calls()
    measure_memory()
