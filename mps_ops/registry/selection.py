"""Chooses a config. An override comes first, then this Mac's measurements, then heuristics."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch

from mps_ops.registry import measurements, neighbours, overrides
from mps_ops.registry.family import Config, Problem, Ranking, SomeConfig, family_of
from mps_ops.registry.measurements import ATEN, Measurement
from mps_ops.runtime import private_torch, settings
from mps_ops.runtime.causes import Cause
from mps_ops.runtime.device import Device, required_device
from mps_ops.runtime.plan import Plan, Unsupported, mapped
from mps_ops.runtime.tensor_meta import TensorMeta

PLANNERS: dict[str, Callable[..., object]] = {}  # each operator adds its own, by its name
LISTENERS: list[Callable[[Problem], None]] = []  # called with every problem that is planned


class _Probe(Plan):
    """Planning stops at the first problem, so that it can be read."""


class _Found(Exception):
    pass


def candidates(op: str, *args: object, **kwargs: object) -> list[Config]:
    """Returns the legal configs for this call, best first. The tensors may be on any device."""
    try:
        problem = read_problem(op, *args, **kwargs)
    except Unsupported:
        return []
    return list(_rank(problem, required_device())[0].configs)


def read_problem(op: str, *args: object, **kwargs: object) -> Problem:
    if op not in PLANNERS:
        known = [name for name in PLANNERS if not name.startswith("_")]
        raise ValueError(f"no operator {op!r} has configs; the operators are {known}")
    values = private_torch.bind_arguments(getattr(torch.ops.mps_ops, op).default, args, kwargs)
    metas = mapped(lambda x: TensorMeta.of(x) if isinstance(x, torch.Tensor) else x, tuple(values))
    try:
        PLANNERS[op](_Probe(required_device(), 0), *metas)
    except _Found as found:
        return cast(Problem, found.args[0])
    raise Unsupported(f"this call of {op} has no choice of config")


def plan_with_best_config(
    plan: Plan,
    problem: Problem,
    try_config: Callable[[SomeConfig], bool],
    *,
    prefer_aten_until_tuned: bool = False,
) -> None:
    """Tries configs until one has added its launches. Raises Unsupported to leave it to ATen."""
    if isinstance(plan, _Probe):
        raise _Found(problem)
    for listener in tuple(LISTENERS):
        listener(problem)
    device, forced = plan.device, overrides.forced_config(plan.override_id)
    (configs, reason, rejections), measured = _rank(problem, device)
    family = family_of(problem)
    if not isinstance(forced, family.config_type):
        forced = None
    elif mismatch := family.override_mismatch(problem, forced, device):
        reason += f"; the forced config {forced} {mismatch}"
    else:
        configs, reason = _with_first(forced, configs), "forced by override()"
    if configs and settings.DEBUG_LEVEL >= settings.CHOICES:
        settings.debug(settings.CHOICES, _explain(problem, configs[0], reason, rejections))
    for config in configs:
        if forced is None and not settings.is_strict():
            _yield_to_aten(problem, config, measured, device, prefer_aten_until_tuned)
        if try_config(cast(SomeConfig, config)):
            return
    raise Unsupported(f"no kernel is left for {problem}", Cause.SELF_TEST_FAILED)


def _yield_to_aten(
    problem: Problem,
    config: Config,
    measured: Measurement | None,
    device: Device,
    until_tuned: bool,
) -> None:
    """Raises Unsupported if ATen is a better choice than `config`, the best that is left."""
    family = family_of(problem)
    if measured and measured.winner == ATEN and not family.aten_may_be_wrong(problem, device):
        raise Unsupported("it measured faster here", Cause.MEASURED_FASTER)
    has_won = measured and family.config_named(measured.winner, [config])
    if not until_tuned or device.simulated or has_won:
        return
    if reason := family.prefer_aten_until_tuned(problem, config, device):
        advice = "and has not been measured here: see mps_ops.tune()"
        raise Unsupported(f"{problem} {reason}, {advice}", Cause.UNTUNED)


def _rank(problem: Problem, device: Device) -> tuple[Ranking, Measurement | None]:
    """Also returns the result that holds for the problem: its own, or else its neighbours'."""
    family = family_of(problem)
    ranking = family.rank(problem, device)
    measured = own = measurements.find(problem, device)
    if own is None and ranking.configs:
        is_large = bool(family.prefer_aten_until_tuned(problem, ranking.configs[0], device))
        measured = neighbours.agreed(problem, device, is_large=is_large)
    if measured and (best := family.config_named(measured.best_config, ranking.configs)):
        if not own and best not in ranking.configs:  # A split of K suits only its own sizes.
            best = next(x for x in ranking.configs if family.config_named(str(best), [x]))
        reason = f"measured here, on {measured.problem}"
        ranking = ranking._replace(configs=_with_first(best, ranking.configs), reason=reason)
    return ranking, measured


def _with_first(config: Config, configs: Sequence[Config]) -> list[Config]:
    return [config, *(other for other in configs if other != config)]


def _explain(
    problem: Problem, chosen: Config, reason: str, rejections: Mapping[Config, str]
) -> str:
    by_reason: dict[str, list[str]] = {}
    for config, why in rejections.items():
        by_reason.setdefault(why, []).append(str(config))
    lines = [f"  rejected {', '.join(names)}: {why}" for why, names in by_reason.items()]
    return "\n".join([f"{problem}: chose {chosen}: {reason}", *lines])
