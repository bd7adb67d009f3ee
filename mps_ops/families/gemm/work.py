"""Counts what each kind of GEMM kernel does, for the cost model."""

import math
from typing import NamedTuple

from mps_ops.families.gemm.configs import (
    SIMDGROUP_WIDTH,
    GemmConfig,
    GemvConfig,
    MppConfig,
    SimdgroupConfig,
    ThinConfig,
)
from mps_ops.families.gemm.problem import VECTOR_BYTES, GemmProblem, OperandLayout
from mps_ops.registry.cost import LOAD, STORE, Work
from mps_ops.runtime.integers import cdiv
from mps_ops.runtime.rates import Rates

_LINE_BYTES = 128
_DEQUANTIZE = 3  # instructions for each weight
_MISSES_OF_FEW_ROWS = 0.25  # The core's own cache serves the rest.


class Operand(NamedTuple):
    layout: OperandLayout
    is_gathered: bool = False
    bits: int | None = None  # of each weight, if they are quantized


class Loads(NamedTuple):
    """Describes one simdgroup's reading of an operand, in one step."""

    number: float  # for each lane
    instructions: float
    cache_cycles: float
    registers: float  # that hold the values


def loads_of(
    operand: Operand, outer: float, depth: float, itemsize: int, rates: Rates, shares: int = 1
) -> Loads:
    """`shares` simdgroups read an `outer` x `depth` block together."""
    layout, elements = operand.layout, outer * depth / shares / SIMDGROUP_WIDTH
    size = operand.bits / 8 if operand.bits else itemsize
    lines, length = (outer, depth) if layout.k_contiguous else (depth, outer)
    cycles = rates.line_cycles * lines * math.ceil(length * size / _LINE_BYTES)
    cycles = (cycles + outer * depth * size / rates.cache_bandwidth) / shares
    if operand.bits:
        return Loads(0, _DEQUANTIZE * elements, cycles, elements * size / 4 + 2)
    count = elements * size / VECTOR_BYTES if layout.in_chunks else elements
    each = LOAD * (1 + 2 * operand.is_gathered) + layout.packed * rates.packed_instructions.of(
        itemsize
    )
    return Loads(count, count * each, cycles, count * (4 if layout.in_chunks else 1))


def work_of(
    problem: GemmProblem, tile: GemmConfig, operands: tuple[Operand, Operand], rates: Rates
) -> Work:
    """Describes the launch that multiplies, with K whole."""
    if isinstance(tile, ThinConfig):
        work = _unstaged(problem, tile, operands, rates)
    elif isinstance(tile, SimdgroupConfig):
        work = _staged(problem, tile, operands, rates)
    else:
        # We do not know how MPP works inside. We take it to stage as we do, at its own rate.
        assert isinstance(tile, MppConfig)
        alike = SimdgroupConfig(
            tile.tile_m, tile.tile_n, tile.staged_depth, tile.simdgroups // 2, 2
        )
        own_rates = rates._replace(product_cycles=rates.mpp_product_cycles)
        work = _staged(problem, alike, operands, own_rates)
    m, n, k, itemsize = problem.m, problem.n, problem.k, problem.dtype.itemsize
    of_b = k * n * (operands[1].bits or 8 * itemsize) / 8
    moved = problem.batch * (m * (k + n) * itemsize + of_b)
    return work._replace(memory_bytes=moved, shared_bytes=of_b, across=cdiv(n, tile.tile_n))


def _staged(
    problem: GemmProblem, tile: SimdgroupConfig, operands: tuple[Operand, Operand], rates: Rates
) -> Work:
    itemsize, simdgroups = problem.dtype.itemsize, tile.threads // SIMDGROUP_WIDTH
    down, across = tile.tile_m / tile.simdgroups_m / 8, tile.tile_n / tile.simdgroups_n / 8
    sums, fragments = down * across, (down + across) * tile.tile_k / 8
    a, b = (
        loads_of(operand, outer, tile.tile_k, itemsize, rates, simdgroups)
        for operand, outer in zip(operands, (tile.tile_m, tile.tile_n), strict=True)
    )
    # A single gathered element has three coordinates. Any other load has an offset.
    places = sum(
        loads.number * (3 if operand.is_gathered and not operand.layout.in_chunks else 1)
        for operand, loads in zip(operands, (a, b), strict=True)
    )
    held = (a.registers + b.registers) * (1.5 if tile.prefetch else 0.7)
    held += (down + across) * itemsize * 0.75 * tile.prefetch  # Its fragments are live with those.
    for_a_sum = rates.sum_registers.of(itemsize) + bool(problem.epilogue.program)
    staged_bytes = (tile.tile_m + tile.tile_n) * tile.tile_k * itemsize / simdgroups
    # Packed 16-bit lanes are joined as they arrive, so nothing else runs during their wait.
    is_joined = itemsize == 2 and any(operand.layout.packed for operand in operands)
    return Work(
        tile.tile_count(problem),
        simdgroups,
        registers=32 + sums * for_a_sum + held + 1.2 * places,
        threadgroup_bytes=tile.threadgroup_bytes(problem),
        steps=cdiv(problem.k, tile.tile_k),
        product_cycles=sums * tile.tile_k / 8 * rates.product_cycles.of(itemsize),
        instructions=fragments * rates.fragment_instructions.of(itemsize)
        + (a.instructions + b.instructions),
        on_core_cycles=fragments * 64 * itemsize / rates.on_core_bandwidth
        + staged_bytes / rates.staging_bandwidth,
        cache_cycles=a.cache_cycles + b.cache_cycles,
        prefetch=tile.prefetch and not is_joined,
        other_instructions=STORE * sums + LOAD * places * operands[0].is_gathered,
        step_depth=tile.tile_k,
    )


def _unstaged(
    problem: GemmProblem, tile: ThinConfig, operands: tuple[Operand, Operand], rates: Rates
) -> Work:
    itemsize, (rows, weight) = problem.dtype.itemsize, operands
    width, outputs = VECTOR_BYTES // itemsize, tile.tile_m * tile.tile_n
    if isinstance(tile, GemvConfig):
        columns = tile.tile_n if tile.b_k_contiguous else width  # of one lane
        depth = SIMDGROUP_WIDTH * width * columns // tile.tile_n
        products, sums, arithmetic = 0.0, 0.0, columns * width * 4 / itemsize
        finishing = 2 * columns * math.log2(depth / width)
    else:
        depth = 128 if weight.bits else 8 * width
        products, sums = outputs * depth / 8**3, outputs / 64
        fragments = (tile.tile_m + tile.tile_n) * depth / 64
        arithmetic = fragments * rates.fragment_instructions.of(itemsize)
        finishing = STORE * outputs / SIMDGROUP_WIDTH
        if not weight.layout.k_contiguous and tile.tile_n < 4 * width:
            weight = Operand(OperandLayout(False, False))  # A lane has less than a chunk.
    if not rows.layout.k_contiguous:
        rows = Operand(OperandLayout(False, False))
    a = loads_of(rows, tile.tile_m, depth, itemsize, rates)
    b = loads_of(weight, tile.tile_n, depth, itemsize, rates)
    held = a.registers + b.registers
    offsets = sum(x.number for x, own in ((a, rows), (b, weight)) if not own.layout.in_chunks)
    return Work(
        tile.tile_count(problem),
        tile.simdgroups,
        registers=26 + 1.1 * held + 0.5 * offsets + sums * rates.sum_registers.of(itemsize),
        threadgroup_bytes=tile.threadgroup_bytes(problem),
        steps=cdiv(problem.k, depth * tile.simdgroups),
        product_cycles=products * rates.product_cycles.of(itemsize),
        instructions=arithmetic + a.instructions + b.instructions,
        on_core_cycles=4 * SIMDGROUP_WIDTH * held / rates.on_core_bandwidth,
        cache_cycles=_MISSES_OF_FEW_ROWS * a.cache_cycles + b.cache_cycles,
        other_instructions=finishing,
        step_depth=depth * tile.simdgroups,
    )
