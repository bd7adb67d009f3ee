"""Counts what kernels/quantized/gemv_core.h does, for the cost model."""

import math

from mps_ops.families.gemm.configs import SIMDGROUP_WIDTH
from mps_ops.families.gemm.problem import OperandLayout
from mps_ops.families.gemm.work import Operand, loads_of
from mps_ops.families.quantized.tiles import PackedGemvConfig
from mps_ops.registry.cost import Work
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.rates import Rates


def gemv_work(
    tile: PackedGemvConfig, m: int, n: int, k: int, itemsize: int, bits: int | None, rates: Rates
) -> Work:
    """With no `bits`, the weight is dense."""
    columns, lanes_along = tile.tile_n // tile.lanes_across, SIMDGROUP_WIDTH // tile.lanes_across
    weight = Operand(OperandLayout(k_contiguous=True, vectorized=True), bits=bits)
    weights = loads_of(weight, tile.tile_n, lanes_along * tile.run, itemsize, rates)
    inputs = tile.tile_m * tile.run  # of one lane
    held = inputs * itemsize / 4 + weights.registers
    return Work(
        cdiv(m, tile.tile_m) * cdiv(n, tile.tile_n),
        tile.simdgroups,
        registers=20 + held + weights.registers * tile.prefetch + 2 * tile.tile_m * columns,
        threadgroup_bytes=4 * tile.simdgroups * tile.tile_m * tile.tile_n,
        memory_bytes=n * k * (bits / 8 if bits else itemsize),
        steps=cdiv(k, tile.step),
        instructions=weights.instructions + inputs * (columns + 1),
        on_core_cycles=4 * SIMDGROUP_WIDTH * held / rates.on_core_bandwidth,
        cache_cycles=weights.cache_cycles,
        prefetch=tile.prefetch,
        other_instructions=2 * tile.tile_m * columns * math.log2(lanes_along),
        step_depth=tile.step,
    )
