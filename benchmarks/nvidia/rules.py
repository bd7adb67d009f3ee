"""Times the rules' choice against every other candidate: python -m benchmarks.nvidia.rules

Change the seed after any change to the cost model, so that it meets new shapes.
Every result is compared with float64.
"""

import itertools
import statistics
from collections.abc import Iterable, Sequence

from torch import Tensor

from benchmarks.nvidia import cases
from benchmarks.nvidia.contenders import in_turn, require_right
from benchmarks.nvidia.tables import Table, Times, log, main
from benchmarks.nvidia.timing import time_all
from mps_ops.compiler.trees import leaves
from mps_ops.ops.operator import OPERATORS
from mps_ops.registry import candidates
from mps_ops.registry.family import Config
from mps_ops.runtime.integers import cdiv
from mps_ops.sim.nvidia import CudaPlan

_SEED = 20261231
_DRAWN = 30
_PAST_THE_CACHE = 120_000_000  # bytes
_MOST_COPIES = 32


def checked_plans(call: cases.Call, configs: Sequence[Config]) -> dict[str, CudaPlan]:
    planner = OPERATORS[call.operator].plan
    plans = {str(config): CudaPlan(planner, *call.arguments, config=config) for config in configs}
    for config in configs:
        allowance = call.allowance * config.error_allowance
        require_right({str(config): plans[str(config)]}, call.expected, allowance)
    return plans


def race(call: cases.Call, configs: Sequence[Config]) -> Times:
    """Returns the seconds of one call. A cold one goes through copies of its operands in turn."""
    plans, tensors = checked_plans(call, configs), leaves(Tensor, list(call.arguments))
    count = cdiv(_PAST_THE_CACHE, sum(tensor.nbytes for tensor in tensors)) if call.is_cold else 1
    copies = [{x: x.clone() for x in tensors} for _ in range(min(count, _MOST_COPIES) - 1)]
    entrants = {name: in_turn([*map(plan.on_copies, copies), plan]) for name, plan in plans.items()}
    times = time_all(entrants)
    return {name: time / (len(copies) + 1) for name, time in times.items()}


def _summary(some: Iterable[cases.Case]) -> list[str]:
    ratios = {}
    for case in some:
        call, label = case(), cases.label_of(case)
        times = log[label] = race(call, candidates(call.operator, *call.arguments))
        ratios[label] = next(iter(times.values())) / min(times.values())
    worst = max(ratios, key=ratios.__getitem__)
    return [f"{statistics.geometric_mean(ratios.values()):.2f}x", f"{ratios[worst]:.2f}x", worst]


def first_choice() -> Table:
    """The first choice's time over the best: on the reference shapes, and on 30 drawn ones"""
    yield ["family", *["geometric mean", "worst", "which is"] * 2]
    for family in cases.FAMILIES:
        drawn = itertools.islice(cases.drawn(family, _SEED), _DRAWN)
        yield [family, *_summary(cases.reference(family)), *_summary(drawn)]


if __name__ == "__main__":
    main(__doc__, first_choice)
