"""Finds the fastest right way to run each problem, and stores it."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor
from tqdm import tqdm

from mps_ops import _C
from mps_ops.families.conv.problem import ConvProblem
from mps_ops.families.conv.workload import ConvWorkload
from mps_ops.families.gemm.configs import Config
from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.families.gemm.workload import GemmWorkload
from mps_ops.registry import measurements, selection
from mps_ops.registry.measurements import ATEN, Measurement
from mps_ops.runtime import settings
from mps_ops.runtime.device import Device, required_device
from mps_ops.tuning import timing
from mps_ops.tuning.workload import Workload


@contextmanager
def tune() -> Iterator[None]:
    """Notes each product that the block calls, measures the new ones at its end, and remembers."""
    required_device()
    problems: list[GemmProblem] = []

    def listener(problem: GemmProblem) -> None:
        problems.append(replace(problem, epilogue=problem.epilogue.without_program()))

    selection.LISTENERS.append(listener)
    _C.clear_plan_cache()  # a cached call would go unheard
    try:
        yield
    finally:
        selection.LISTENERS.remove(listener)
    for _ in tune_each(problems):
        pass


def tune_each(problems: Iterable[GemmProblem], *, again: bool = False) -> Iterator[Measurement]:
    """Each result is stored before the next is begun, so an interruption loses only one."""
    device = required_device()
    by_bucket = {
        measurements.bucket_of(problem): problem
        for problem in problems
        if problem.flops and (again or measurements.find(problem, device) is None)
    }
    if not by_bucket:
        return
    with tqdm(by_bucket.values(), desc="tuning", unit="shape", disable=None) as progress:
        for problem in progress:
            progress.set_postfix_str(str(problem))
            if measurement := _measure(problem, device):
                measurements.store(problem, device, measurement)
                yield measurement


def workload_for(problem: GemmProblem) -> Workload:
    return ConvWorkload(problem) if isinstance(problem, ConvProblem) else GemmWorkload(problem)


def _measure(problem: GemmProblem, device: Device) -> Measurement | None:
    workload = workload_for(problem)
    contenders = {
        str(config): workload.ours(config)
        for config in workload.candidates()
        if _is_right(config, workload.result_of(config), workload)
    }
    if not contenders:
        return None
    ours = list(contenders)
    if _is_right(None, workload.aten_result(), workload):
        contenders[ATEN] = workload.aten()

    incumbent = ours[0]
    timings = timing.race(contenders, to_the_end=(incumbent, ATEN))
    challengers = [name for name in ours if timings[name].beats(timings[incumbent])]
    best = min(challengers, key=lambda name: timings[name].seconds, default=incumbent)
    # In the simulator, ATen is the CPU's BLAS: no rival for a GPU kernel.
    aten_wins = ATEN in timings and timings[ATEN].beats(timings[best]) and not device.simulated

    ranked = sorted(timings, key=lambda name: timings[name].seconds)
    microseconds = {name: round(1e6 * timings[name].seconds, 2) for name in ranked}
    settings.debug(settings.CHOICES, f"{problem}: microseconds: {microseconds}")
    return Measurement(ATEN if aten_wins else best, best, str(problem), microseconds)


def _is_right(config: Config | None, result: Tensor | None, workload: Workload) -> bool:
    """No config stands for ATen."""
    if result is None:
        return False
    if fault := workload.fault_in(result, config):
        message = (
            f"mps_ops will not time {config or ATEN} on {workload.problem}: {fault}. "
            "Please report this message with the output of `mps-ops doctor --json`."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return fault is None
