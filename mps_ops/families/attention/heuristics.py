"""Lists attention's tiles, and says which an Apple GPU gets. We have measured none on one."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from mps_ops.families.attention.configs import AttentionConfig
from mps_ops.families.attention.problem import AttentionProblem, Variant
from mps_ops.families.gemm.heuristics import FAMILY_WITH_MATRIX_UNITS
from mps_ops.runtime.device import Device

PREFILL = AttentionConfig(8, 32, row_shares=4, staged=True)
SHORT = AttentionConfig(8, 16, row_shares=2, walk_shares=2, staged=True)
DECODING = AttentionConfig(8, 16, walk_shares=8)

TALL_TILES = (
    PREFILL,
    replace(PREFILL, staged=False),  # from M3 on, staging may lose
    # The rest are larger, like GEMM's fastest on an NVIDIA GPU.
    AttentionConfig(8, 32, row_shares=8, staged=True, prefetch=True),
    AttentionConfig(16, 16, row_shares=4, staged=True, prefetch=True),
    AttentionConfig(16, 16, row_shares=8, staged=True, prefetch=True),
    AttentionConfig(16, 32, row_shares=4, staged=True),
    AttentionConfig(16, 32, row_shares=4, staged=True, prefetch=True),
    AttentionConfig(16, 32, row_shares=8, staged=True, prefetch=True),
    AttentionConfig(16, 64, row_shares=4, staged=True, prefetch=True),
)
SHORT_TILES = (
    DECODING,
    SHORT,
    AttentionConfig(8, 16, walk_shares=4),
    AttentionConfig(8, 32, walk_shares=4),
    AttentionConfig(8, 32, walk_shares=8),
    AttentionConfig(16, 16, walk_shares=4),
)

# M1 and M2 have 128 registers a thread, and the rules leave half of them for the walk.
_RESIDENT_REGISTERS = 64
_STAGING_REGISTERS = 32
_MOST_SIMDGROUPS = 8
_MOST_SHORT_ROWS = 16
_HEADS_THAT_STOCK_FUSES = 32, 64, 72, 80, 96, 128, 256


def preferred_tile(problem: AttentionProblem, device: Device) -> tuple[AttentionConfig, str]:
    if problem.owned_rows <= DECODING.tile:
        tile, reason = DECODING, "few rows use each key once, so simdgroups share the walk"
    elif problem.owned_rows <= SHORT.tile:
        tile, reason = SHORT, "two simdgroups cover the rows, and two more share the walk"
    else:
        tile, reason = PREFILL, "MLX's tile: four simdgroups own 32 rows"
    return fitted(tile, problem.variant, device), reason


def all_tiles(problem: AttentionProblem, device: Device) -> Iterator[AttentionConfig]:
    """Yields each tile as the rules would fit it, and then with twice the registers."""
    rows = problem.owned_rows
    tiles = SHORT_TILES * (rows <= 4 * _MOST_SHORT_ROWS) + TALL_TILES * (rows > _MOST_SHORT_ROWS)
    for budget in _RESIDENT_REGISTERS, 2 * _RESIDENT_REGISTERS:
        yield from (fitted(tile, problem.variant, device, budget) for tile in tiles)


def fitted(
    tile: AttentionConfig, variant: Variant, device: Device, budget: int = _RESIDENT_REGISTERS
) -> AttentionConfig:
    """Divides a wide head among simdgroups, and shortens the block until it can be staged."""
    while tile.resident_registers(variant) > budget and tile.head_shares < _MOST_SIMDGROUPS:
        tile = replace(tile, head_shares=2 * tile.head_shares)
    while tile.simdgroups > _MOST_SIMDGROUPS:
        halved = "walk_shares" if tile.walk_shares > 1 else "row_shares"
        tile = replace(tile, **{halved: getattr(tile, halved) // 2})

    def fits(tile: AttentionConfig) -> bool:
        has_memory = tile.threadgroup_bytes(variant) <= device.max_threadgroup_bytes
        return has_memory and tile.staging_registers(variant) <= _STAGING_REGISTERS

    while not fits(tile) and tile.block > 16:
        tile = replace(tile, block=tile.block // 2)
    if fits(tile) and tile.row_shares > 1:
        return tile
    return replace(tile, staged=False, prefetch=False)


def why_aten_may_be_faster(problem: AttentionProblem, device: Device) -> str | None:
    """Stock has no fused backward, and fuses prefill from torch 2.13, for some head sizes."""
    if problem.is_decoding or not problem.is_torchs:
        return None
    head_size, value_size = problem.variant.head_size, problem.variant.value_size
    is_common = head_size == value_size and head_size in _HEADS_THAT_STOCK_FUSES
    if is_common and torch.__version__ >= "2.13":
        return "is a prefill that stock fuses too"
    if device.family >= FAMILY_WITH_MATRIX_UNITS and problem.dtype.itemsize == 2:
        return "would leave idle the matrix units that stock uses"
    return None
