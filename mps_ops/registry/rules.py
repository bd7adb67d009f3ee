"""Ranks the configs for a problem, as a pure function of the problem and the device.

Each rule follows what a peer ships or has published, and says which. We have measured none of them
on an Apple GPU.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mps_ops.registry import tiles
from mps_ops.registry.configs import SIMDGROUP_WIDTH, Config, MppConfig, ThinConfig
from mps_ops.registry.problems import GemmProblem
from mps_ops.runtime.device import Device

SCRATCH_LIMIT = 64_000_000  # bytes, for the partial sums of split-K
LEAST_SIDE_FOR_STOCK = 256  # below it, a GEMM is not bound by arithmetic

_FAMILY_WITH_MATRIX_UNITS = 10  # M5
_MOST_CORES_OF_A_BASE_CHIP = 10
_SIMDGROUPS_TO_FILL_A_CORE = 24  # metal-benchmarks, on M1 and M2
_MOST_SPLITS = 32  # as in MLX
_SHALLOWEST_SLICE = 256
_SHALLOWEST_SPLIT_BY_RULE = 2048  # our guess at where a second launch starts to pay

Rule = tuple[Config, str]  # with its reason


class Ranking(NamedTuple):
    configs: list[Config]  # the legal ones, best first
    reason: str  # for the first
    rejections: dict[Config, str]


def rank(problem: GemmProblem, device: Device) -> Ranking:
    rejections = {
        tile: why
        for tile in tiles.TILES
        if (why := tile.rejection(problem, device) or tile.mismatch(problem))
    }
    favourites = [
        _scheduled(tile, reason, problem, device)
        for tile, reason in _favourites(problem, device)
        if tile not in rejections
    ]
    others = [
        config
        for tile in tiles.TILES
        if tile not in rejections
        for config in _schedules(tile, problem, device)
    ]
    # Every tile comes once before any comes twice, so that the next candidate is another kernel.
    kinds = {type(config) for config, _ in favourites}
    others.sort(key=lambda config: (config != config.unscheduled(), type(config) not in kinds))
    configs = list(dict.fromkeys([*(config for config, _ in favourites), *others]))
    return Ranking(configs, favourites[0][1] if favourites else "the first that fits", rejections)


def is_left_to_stock_until_measured(problem: GemmProblem, device: Device) -> bool:
    """For layers. metalBLAS found stock about level with its best, or ahead, past 1024^3."""
    stock_may_be_wrong = device.family < 9 and problem.k >= 32767  # PyTorch#195163
    is_large = (
        problem.flops >= 2 * 1024**3
        and min(problem.m, problem.n, problem.k) >= LEAST_SIDE_FOR_STOCK
    )
    return is_large and not device.simulated and not stock_may_be_wrong


def _favourites(problem: GemmProblem, device: Device) -> Iterator[Rule]:
    if problem.m == 1:
        yield _gemv_tile(problem)
    elif problem.m <= 16:
        yield _thin_tile(problem)
    if device.family >= _FAMILY_WITH_MATRIX_UNITS:
        yield _shrunk(_mpp_tile(problem), [tiles.MPP_SHORT, tiles.MPP_SMALL], problem, device)
    yield _shrunk(_simdgroup_tile(problem, device), [tiles.SMALL, tiles.TINY], problem, device)


def _gemv_tile(problem: GemmProblem) -> Rule:
    if not problem.b.k_contiguous:
        return tiles.GEMV_ACROSS, "M=1: lanes read whole cache lines along N"
    if problem.k * problem.dtype.itemsize >= 16 * tiles.GEMV_DEEP.threads * 2:
        return (
            tiles.GEMV_DEEP,
            "M=1: four outputs at a time, as in MLX, and K fills four simdgroups",
        )
    return tiles.GEMV_SHALLOW, "M=1: four outputs for each simdgroup, as in MLX"


def _thin_tile(problem: GemmProblem) -> Rule:
    reason = "M up to 16 is bound by memory; MLX and ggml have such a kernel too"
    if problem.b.k_contiguous:
        return tiles.THIN_8 if problem.m <= 8 else tiles.THIN_16, reason
    return tiles.THIN_8_WIDE if problem.m <= 8 else tiles.THIN_16_WIDE, reason


def _mpp_tile(problem: GemmProblem) -> Rule:
    side = max(problem.m, problem.n)
    if side <= 256:
        return tiles.MPP_SMALL, "metalBLAS's tile on an M5 Pro for sides up to 256"
    if side <= 1024:
        return tiles.MPP_SHORT, "metalBLAS's tile on an M5 Pro for sides up to 1024"
    if problem.m <= 48:
        return tiles.MPP_SHORT, "PyTorch's MPP tile for M up to 48"
    return tiles.MPP_SQUARE, "metalBLAS's default tile on an M5 Pro"


def _simdgroup_tile(problem: GemmProblem, device: Device) -> Rule:
    if problem.m <= 24:
        return tiles.SHORT_16, "PyTorch's tile for M up to 24"
    if problem.m <= 48:
        return tiles.SHORT_32, "PyTorch's tile for M up to 48"
    if device.cores > _MOST_CORES_OF_A_BASE_CHIP:
        return tiles.SQUARE, "MLX's tile on Pro and Max chips"
    if problem.orientation == "NT":
        return tiles.NARROW, "MLX's tile for NT on base chips"
    if problem.dtype.itemsize == 2:
        return tiles.SQUARE_TWO_SIMDGROUPS, "MLX's tile for 16-bit types on base chips"
    return tiles.SQUARE, "MLX's tile for float32 on base chips"


def _shrunk(rule: Rule, smaller_tiles: list[Config], problem: GemmProblem, device: Device) -> Rule:
    tile, reason = rule
    for smaller in smaller_tiles:
        is_smaller = smaller.tile_m <= tile.tile_m and smaller.tile_n <= tile.tile_n
        if is_smaller and smaller != tile and tile.tile_count(problem) < device.cores:
            tile = smaller
            reason = f"shrunk until each of {device.cores} cores has a tile, as in Apple's library"
    return tile, reason


def _scheduled(tile: Config, reason: str, problem: GemmProblem, device: Device) -> Rule:
    """Tiles go in plain order: MLX's do on simdgroups, and metalBLAS lost by swizzling MPP's."""
    least_depth = (3 if isinstance(tile, MppConfig) else 1) * max(problem.m, problem.n)
    splits = _splits_to_fill(tile, problem, device)
    if splits > 1 and problem.k >= max(least_depth, _SHALLOWEST_SPLIT_BY_RULE):
        return replace(tile, splits=splits), f"{reason}; deep and narrow, so split as in MLX"
    return tile, reason


def _schedules(tile: Config, problem: GemmProblem, device: Device) -> Iterator[Config]:
    yield tile
    splits = _splits_to_fill(tile, problem, device)
    yield from (replace(tile, splits=count) for count in (splits, splits // 2) if count > 1)
    if splits == 1 and tile.can_swizzle and problem.m >= 4 * tile.tile_m:
        yield replace(tile, swizzle=4)


def _splits_to_fill(tile: Config, problem: GemmProblem, device: Device) -> int:
    """A power of two."""
    simdgroups = tile.threads // SIMDGROUP_WIDTH
    room = (
        _SIMDGROUPS_TO_FILL_A_CORE * device.cores // max(simdgroups * tile.tile_count(problem), 1)
    )
    sharing_k = simdgroups if isinstance(tile, ThinConfig) else 1
    by_depth = problem.k // (_SHALLOWEST_SLICE * sharing_k)
    return 1 << max(min(room, by_depth, _MOST_SPLITS, most_splits(problem)), 1).bit_length() - 1


def most_splits(problem: GemmProblem) -> int:
    return SCRATCH_LIMIT // max(4 * problem.batch * problem.m * problem.n, 1)
