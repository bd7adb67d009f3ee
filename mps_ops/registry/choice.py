"""The order of authority: an override, then the rules."""

from collections.abc import Callable
from typing import Any

import torch

from mps_ops.registry import overrides, rules
from mps_ops.registry.configs import Config
from mps_ops.registry.problems import GemmProblem
from mps_ops.runtime import settings
from mps_ops.runtime.device import Device, required_device
from mps_ops.runtime.plan import Unsupported
from mps_ops.runtime.spec import Spec

# Each operator adds the function that reads its arguments as a problem.
PROBLEM_READERS: dict[str, Callable[..., GemmProblem]] = {}


def candidates(op: str, *args: Any, **kwargs: Any) -> list[Config]:
    """The legal configs for this call of `op`, best first. The tensors may be on any device."""
    if op not in PROBLEM_READERS:
        raise ValueError(f"no operator {op!r} has configs; those that do: {list(PROBLEM_READERS)}")

    def describe(value: Any) -> Any:
        return Spec.of(value) if isinstance(value, torch.Tensor) else value

    named = {name: describe(value) for name, value in kwargs.items()}
    try:
        problem = PROBLEM_READERS[op](*map(describe, args), **named)
    except Unsupported:
        return []
    return choose(problem, required_device(), variant=0)


def choose(problem: GemmProblem, device: Device, variant: int) -> list[Config]:
    """The configs to try, in order."""
    ranking = rules.rank(problem, device)
    order, reason = ranking.configs, ranking.reason
    if forced := overrides.forced_config(variant):
        if rejection := forced.rejection(problem, device):
            raise ValueError(f"the forced config {forced} cannot run {problem}: it {rejection}")
        order, reason = list(dict.fromkeys([forced, *order])), "forced by override()"
    if order and settings.DEBUG_LEVEL >= settings.CHOICES:
        lines = [f"{problem}: chose {order[0]}: {reason}"]
        lines += [f"  rejected {config}: {why}" for config, why in ranking.rejections.items()]
        settings.debug(settings.CHOICES, "\n".join(lines))
    return order
