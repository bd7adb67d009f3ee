"""Ranks the configs for a problem, as a pure function of the problem and the device."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mps_ops.families.conv import heuristics as conv_heuristics
from mps_ops.families.conv.problem import ConvPass, ConvProblem
from mps_ops.families.gemm import heuristics, tiles
from mps_ops.families.gemm.configs import SIMDGROUP_WIDTH, Config, MppConfig, ThinConfig
from mps_ops.families.gemm.heuristics import Rule
from mps_ops.families.gemm.problem import GemmProblem
from mps_ops.runtime.device import Device

SCRATCH_LIMIT = 64_000_000  # bytes, for the partial sums of split-K
SIMDGROUPS_TO_FILL_A_CORE = 24  # metal-benchmarks, on M1 and M2

_MOST_SPLITS = 32  # as in MLX
_MOST_SPLITS_OF_PIXELS = 256  # a convolution's weight gradient sums over far more than MLX's GEMMs
_SHALLOWEST_SLICE = 256
_SHALLOWEST_SPLIT_BY_RULE = 2048  # our guess at where a second launch starts to pay


class Ranking(NamedTuple):
    configs: list[Config]  # the legal ones, best first
    reason: str  # for the first
    rejections: dict[Config, str]


def rank(problem: GemmProblem, device: Device) -> Ranking:
    offered = tiles.CONV_TILES if problem.gathers else tiles.TILES
    rejections = {
        tile: why
        for tile in offered
        if (why := tile.rejection(problem, device) or tile.mismatch(problem))
    }
    preferred = [
        _scheduled(tile, reason, problem, device)
        for tile, reason in _preferred_tiles(problem, device)
        if tile not in rejections
    ]
    others = [
        config
        for tile in offered
        if tile not in rejections
        for config in _schedules(tile, problem, device)
    ]
    # Every tile comes once before any comes twice, so that the next candidate is another kernel.
    kinds = {type(config) for config, _ in preferred}
    others.sort(key=lambda config: (config != config.unscheduled(), type(config) not in kinds))
    configs = list(dict.fromkeys([*(config for config, _ in preferred), *others]))
    return Ranking(configs, preferred[0][1] if preferred else "the first that fits", rejections)


def prefers_aten_until_tuned(problem: GemmProblem, device: Device) -> bool:
    """For layers."""
    if device.simulated:
        return False
    if isinstance(problem, ConvProblem) and problem.gathers:
        return conv_heuristics.aten_may_be_faster(problem, device)
    aten_may_be_wrong = device.family < 9 and problem.k >= 32767  # PyTorch#195163
    return heuristics.aten_may_be_faster(problem) and not aten_may_be_wrong


def _preferred_tiles(problem: GemmProblem, device: Device) -> Iterator[Rule]:
    if isinstance(problem, ConvProblem) and problem.gathers:
        return conv_heuristics.preferred_tiles(problem, device)
    return heuristics.preferred_tiles(problem, device)


def _scheduled(tile: Config, reason: str, problem: GemmProblem, device: Device) -> Rule:
    """Tiles go in plain order: MLX's do on simdgroups, and metalBLAS lost by swizzling MPP's."""
    if isinstance(problem, ConvProblem) and problem.role is not ConvPass.WEIGHT_GRAD:
        return tile, reason  # one launch, as in MLX
    least_depth = (3 if isinstance(tile, MppConfig) else 1) * max(problem.m, problem.n)
    splits = _splits_to_fill(tile, problem, device)
    if splits > 1 and problem.k >= max(least_depth, _SHALLOWEST_SPLIT_BY_RULE):
        return replace(tile, splits=splits), f"{reason}; deep and narrow, so split as in MLX"
    return tile, reason


def _schedules(tile: Config, problem: GemmProblem, device: Device) -> Iterator[Config]:
    yield tile
    splits = _splits_to_fill(tile, problem, device)
    counts = (splits, splits // 2, *(_splits_to_fill(tile, problem, device, n) for n in (2, 3)))
    yield from (replace(tile, splits=count) for count in counts if count > 1)
    if splits == 1 and tile.can_swizzle and not problem.gathers and problem.m >= 4 * tile.tile_m:
        yield replace(tile, swizzle=4)


def _splits_to_fill(tile: Config, problem: GemmProblem, device: Device, share: int = 1) -> int:
    """A power of two, as in MLX; or exactly as many as give each core 1/`share` of a full load."""
    if not tile.can_split:
        return 1
    simdgroups = tile.threads // SIMDGROUP_WIDTH
    launched = max(simdgroups * tile.tile_count(problem), 1)
    room = SIMDGROUPS_TO_FILL_A_CORE * device.cores // (share * launched)
    sharing_k = simdgroups if isinstance(tile, ThinConfig) else 1
    by_depth = problem.k // (_SHALLOWEST_SLICE * sharing_k)
    most = _MOST_SPLITS_OF_PIXELS if isinstance(problem, ConvProblem) else _MOST_SPLITS
    splits = max(min(room, by_depth, most, max_splits(problem)), 1)
    return splits if share > 1 else 1 << splits.bit_length() - 1


def max_splits(problem: GemmProblem) -> int:
    return SCRATCH_LIMIT // max(4 * problem.batch * problem.m * problem.n, 1)
