"""Finds the fastest correct config for each problem, and stores it."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor
from tqdm import tqdm

from mps_ops import _C
from mps_ops.registry import measurements, selection
from mps_ops.registry.family import Config, Problem, family_of
from mps_ops.registry.measurements import ATEN, Measurement
from mps_ops.runtime import settings
from mps_ops.runtime.device import Device, required_device
from mps_ops.tuning import timing
from mps_ops.tuning.runner import Runner


@contextmanager
def tune() -> Iterator[None]:
    """Records the block's problems. At its end, measures the new ones and stores the results."""
    with recording_problems() as problems:
        yield
    for _ in tune_each(problems):
        pass


@contextmanager
def recording_problems() -> Iterator[list[Problem]]:
    required_device()
    problems: list[Problem] = []
    listener = problems.append
    selection.LISTENERS.append(listener)
    _C.clear_plan_cache()  # a cached call would not reach the listener
    try:
        yield problems
    finally:
        selection.LISTENERS.remove(listener)


def tune_each(
    problems: Iterable[Problem], *, again: bool = False, most_configs: int | None = None
) -> Iterator[Measurement]:
    """Measures the problems and stores each result at once, so an interruption loses only one."""
    device = required_device()
    by_bucket = {
        (type(problem), family_of(problem).bucket(problem)): problem
        for problem in problems
        if problem.flops and (again or measurements.find(problem, device) is None)
    }
    if not by_bucket:
        return
    with tqdm(by_bucket.values(), desc="tuning", unit="shape", disable=None) as progress:
        for problem in progress:
            progress.set_postfix_str(str(problem))
            if measurement := _measure(problem, device, most_configs):
                measurements.store(problem, device, measurement)
                yield measurement


def _measure(problem: Problem, device: Device, most_configs: int | None) -> Measurement | None:
    runner = Runner(problem)
    contenders = {
        str(config): runner.ours(config)
        for config in runner.candidates()[:most_configs]
        if _is_correct(config, runner.result_of(config), runner)
    }
    if not contenders:
        return None
    ours = list(contenders)
    if runner.workload.races_aten and _is_correct(None, runner.aten_result(), runner):
        contenders[ATEN] = runner.aten()

    incumbent = ours[0]
    timings = timing.race(contenders, to_the_end=(incumbent, ATEN))
    challengers = [name for name in ours if timings[name].beats(timings[incumbent])]
    best = min(challengers, key=lambda name: timings[name].seconds, default=incumbent)
    # In the simulator, ATen is the CPU's BLAS, so the comparison would mean nothing.
    aten_wins = ATEN in timings and timings[ATEN].beats(timings[best]) and not device.simulated

    ranked = sorted(timings, key=lambda name: timings[name].seconds)
    microseconds = {name: round(1e6 * timings[name].seconds, 2) for name in ranked}
    settings.debug(settings.CHOICES, f"{problem}: microseconds: {microseconds}")
    return Measurement(ATEN if aten_wins else best, best, str(problem), microseconds)


def _is_correct(config: Config | None, result: Tensor | None, runner: Runner) -> bool:
    """Checks a result, and warns if it is wrong. A config of None means ATen."""
    if result is None:
        return False
    if fault := runner.fault_in(result, config):
        message = (
            f"mps_ops will not time {config or ATEN} on {runner.problem}: {fault}. "
            "Please report this message with the output of `mps-ops doctor --json`."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return fault is None
