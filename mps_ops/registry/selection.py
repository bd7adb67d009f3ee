"""The order of authority: an override, then this Mac's measurements, then the rules."""

from collections.abc import Callable
from typing import Any

import torch

from mps_ops.families.gemm import ranking
from mps_ops.families.gemm.configs import Config, find_by_name
from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.registry import measurements, overrides
from mps_ops.runtime import settings
from mps_ops.runtime.device import Device, required_device
from mps_ops.runtime.plan import Unsupported
from mps_ops.runtime.tensor_meta import TensorMeta

# Each operator adds the function that reads its arguments as a problem.
PROBLEM_READERS: dict[str, Callable[..., GemmProblem]] = {}

# Each hears of every problem that is planned.
LISTENERS: list[Callable[[GemmProblem], None]] = []


def candidates(op: str, *args: Any, **kwargs: Any) -> list[Config]:
    """The legal configs for this call of `op`, best first. The tensors may be on any device."""
    try:
        problem = read_problem(op, *args, **kwargs)
    except Unsupported:
        return []
    return candidates_for(problem)


def candidates_for(problem: GemmProblem) -> list[Config]:
    return _rank(problem, required_device()).configs


def read_problem(op: str, *args: Any, **kwargs: Any) -> GemmProblem:
    if op not in PROBLEM_READERS:
        raise ValueError(f"no operator {op!r} has configs; those that do: {list(PROBLEM_READERS)}")

    def describe(value: Any) -> Any:
        return TensorMeta.of(value) if isinstance(value, torch.Tensor) else value

    named = {name: describe(value) for name, value in kwargs.items()}
    return PROBLEM_READERS[op](*map(describe, args), **named)


def choose(
    problem: GemmProblem, device: Device, override_id: int, *, prefer_aten_until_tuned: bool = False
) -> list[Config]:
    """The configs to try, in order. Raises Unsupported where ATen is the better choice."""
    for listener in tuple(LISTENERS):
        listener(problem)
    order, reason, rejections = _rank(problem, device)
    forced = overrides.forced_config(override_id)
    if forced is None:
        if why := reason_for_aten(problem, device, prefer_aten_until_tuned=prefer_aten_until_tuned):
            raise Unsupported(why)
    elif rejection := forced.rejection(problem, device):
        raise ValueError(f"the forced config {forced} cannot run {problem}: it {rejection}")
    elif mismatch := forced.mismatch(problem):
        reason += f"; the forced config {forced} {mismatch}"
    else:
        order, reason = _with_first(forced, order), "forced by override()"
    if order and settings.DEBUG_LEVEL >= settings.CHOICES:
        settings.debug(settings.CHOICES, _explain(problem, order[0], reason, rejections))
    return order


def reason_for_aten(
    problem: GemmProblem, device: Device, *, prefer_aten_until_tuned: bool
) -> str | None:
    if settings.is_strict():
        return None  # our kernels can do it, and nothing else may
    if measured := measurements.find(problem, device):
        return "it measured faster here" if measured.winner == measurements.ATEN else None
    if prefer_aten_until_tuned and ranking.prefers_aten_until_tuned(problem, device):
        return (
            f"{problem} may suit stock better, and has not been measured here: see mps_ops.tune()"
        )
    return None


def _rank(problem: GemmProblem, device: Device) -> ranking.Ranking:
    by_rule = ranking.rank(problem, device)
    if measured := measurements.find(problem, device):
        best = find_by_name(measured.best_config, by_rule.configs)
        if best is not None:
            reason = f"measured here, on {measured.problem}"
            return by_rule._replace(configs=_with_first(best, by_rule.configs), reason=reason)
    return by_rule


def _with_first(config: Config, configs: list[Config]) -> list[Config]:
    return [config, *(other for other in configs if other != config)]


def _explain(
    problem: GemmProblem, chosen: Config, reason: str, rejections: dict[Config, str]
) -> str:
    by_reason: dict[str, list[str]] = {}
    for config, why in rejections.items():
        by_reason.setdefault(why, []).append(str(config))
    lines = [f"  rejected {', '.join(names)}: {why}" for why, names in by_reason.items()]
    return "\n".join([f"{problem}: chose {chosen}: {reason}", *lines])
