"""Keeps layers from doing on simdgroups what stock does on an M5's matrix units."""

from mps_ops.registry import conv_rules, measurements, overrides, rules
from mps_ops.registry.configs import Config, MppConfig, find_by_name
from mps_ops.registry.conv_problems import ConvProblem
from mps_ops.registry.problems import GemmProblem
from mps_ops.runtime import settings
from mps_ops.runtime.plan import Plan, Unsupported


def require_no_idle_units(plan: Plan, problem: GemmProblem, config: Config) -> None:
    """Leaves the product to stock if `config`, the best that is left, would idle the units.

    Only MPP reaches them. It may be too new for macOS or the Metal version, have failed its probe,
    or be unable to read the operands. An override or a measurement outranks this rule.
    """
    device = plan.device
    has_units = device.family >= rules.FAMILY_WITH_MATRIX_UNITS and not device.simulated
    if not has_units or isinstance(config, MppConfig) or not _gains(problem):
        return
    if settings.is_strict() or config == overrides.forced_config(plan.variant):
        return
    measured = measurements.find(problem, device)
    if not (measured and find_by_name(measured.winner, [config])):
        raise Unsupported(f"stock runs {problem} on the matrix units, and we have no MPP for it")


def _gains(problem: GemmProblem) -> bool:
    if isinstance(problem, ConvProblem) and problem.gathers:
        return conv_rules.gains_from_matrix_units(problem)
    return rules.gains_from_matrix_units(problem)
