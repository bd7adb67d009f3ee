"""Keeps layers from doing on simdgroups what ATen does on an M5's matrix units."""

from mps_ops.families.conv import heuristics as conv_heuristics
from mps_ops.families.conv.problem import ConvProblem
from mps_ops.families.gemm import heuristics
from mps_ops.families.gemm.configs import Config, MppConfig, find_by_name
from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.registry import measurements, overrides
from mps_ops.runtime import settings
from mps_ops.runtime.plan import Plan, Unsupported


def require_no_idle_units(plan: Plan, problem: GemmProblem, config: Config) -> None:
    """Leaves the product to ATen if `config`, the best that is left, would idle the units.

    Only MPP reaches them. It may be too new for macOS or the Metal version, have failed its probe,
    or be unable to read the operands. An override or a measurement outranks this rule.
    """
    device = plan.device
    has_units = device.family >= heuristics.FAMILY_WITH_MATRIX_UNITS and not device.simulated
    if not has_units or isinstance(config, MppConfig) or not _gains(problem):
        return
    if settings.is_strict() or config == overrides.forced_config(plan.override_id):
        return
    measured = measurements.find(problem, device)
    if not (measured and find_by_name(measured.winner, [config])):
        raise Unsupported(f"stock runs {problem} on the matrix units, and we have no MPP for it")


def _gains(problem: GemmProblem) -> bool:
    if isinstance(problem, ConvProblem) and problem.gathers:
        return conv_heuristics.gains_from_matrix_units(problem)
    return heuristics.gains_from_matrix_units(problem)
