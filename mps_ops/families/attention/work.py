"""Counts what a pass of attention does, for the cost model."""

import math

from mps_ops.families.attention.configs import AttentionConfig
from mps_ops.families.attention.kernels import MERGE_THREADS
from mps_ops.families.attention.problem import AttentionProblem, Pass
from mps_ops.families.gemm.configs import SIMDGROUP_WIDTH
from mps_ops.families.gemm.problem import VECTOR_BYTES
from mps_ops.registry.cost import LOAD, Work
from mps_ops.runtime.device import Device
from mps_ops.runtime.integers import cdiv

_SCORES = 10  # instructions for each fragment of scores, or of sums to rescale
# Registers hold too few of a step's loads at once, so it waits for memory more than once.
_WAITS_UNSTAGED, _WAITS_UNSTAGED_BACKWARD = 3.5, 2
_WAITS_OF_A_STAGED_LOAD = 0.1
_WAITS_OF_THE_MERGE = 8
_MERGED_SPLIT = 8  # instructions
_LEAST_STEPS_IN_A_SPLIT = 2  # see kernels/attention/forward.metal


def work_of(problem: AttentionProblem, device: Device, config: AttentionConfig) -> list[Work]:
    variant, rates, itemsize = problem.variant, device.rates, problem.dtype.itemsize
    is_forward = variant.which is Pass.FORWARD
    # These count fragments, for one simdgroup.
    down, across = config.block / 8, config.rows / 8
    summed = sum(map(config.columns, variant.summed_sizes)) / 8
    columns = sum(map(config.columns, variant.held_sizes)) / 8 + summed
    exchanges = config.head_shares * (config.head_shares > 1)
    scores = across * (down * (1 + exchanges) + summed * is_forward)

    row_bytes = (variant.head_size + variant.value_size) * itemsize
    step_bytes = config.step * row_bytes / config.simdgroups
    read_bytes = down * columns * 64 * itemsize
    loads = (step_bytes if config.staged else read_bytes) / (SIMDGROUP_WIDTH * VECTOR_BYTES)
    arriving_cycles = read_bytes / rates.on_core_bandwidth
    waits = _WAITS_UNSTAGED if is_forward else _WAITS_UNSTAGED_BACKWARD
    if config.staged:
        arriving_cycles = step_bytes / rates.staging_bandwidth
        waits = 1 if config.prefetch else 1 + _WAITS_OF_A_STAGED_LOAD * loads
    registers = 50 + config.resident_registers(variant) + 5 * down * across + 25 * (not is_forward)
    registers += across * summed * (rates.sum_registers.of(itemsize) - 2)
    registers += config.staging_registers(variant) * (1.2 if config.prefetch else 0.7)
    heads, rows = problem.batch * problem.key_heads, problem.queries * problem.group
    work = Work(
        config.tile_count(problem) * config.splits,
        config.simdgroups,
        registers=registers + (0 if config.staged else 2 * loads),
        threadgroup_bytes=config.threadgroup_bytes(variant),
        memory_bytes=heads * (problem.keys + rows) * row_bytes,
        steps=_steps(problem, config),
        product_cycles=down * across * columns * rates.product_cycles.of(itemsize),
        instructions=down * columns * rates.fragment_instructions.of(itemsize)
        + (_SCORES * scores + LOAD * loads),
        on_core_cycles=read_bytes / rates.on_core_bandwidth + arriving_cycles,
        cache_cycles=step_bytes / rates.cache_bandwidth,
        waits=waits,
        prefetch=config.prefetch,
        other_instructions=_SCORES * across * columns,
        imbalance=1.8 if problem.is_causal and config.splits == 1 else 1,
    )
    if config.splits == 1:
        return [work]
    return [work, _merging(heads * rows, variant.value_size, config.splits)]


def _merging(rows: int, columns: int, splits: int) -> Work:
    """A simdgroup takes 32 columns of a row, and 32 splits a step however few there are."""
    simdgroups = MERGE_THREADS // SIMDGROUP_WIDTH
    return Work(
        cdiv(rows * cdiv(columns, SIMDGROUP_WIDTH), simdgroups),
        simdgroups,
        registers=48,
        threadgroup_bytes=0,
        memory_bytes=4 * rows * columns * splits,
        steps=cdiv(splits, SIMDGROUP_WIDTH),
        instructions=SIMDGROUP_WIDTH * _MERGED_SPLIT,
        waits=2,
        other_waits=_WAITS_OF_THE_MERGE,
    )


def _steps(problem: AttentionProblem, config: AttentionConfig) -> int:
    """Returns the mean over the threadgroups."""
    owns_keys = problem.variant.which is Pass.KEY_VALUE_GRAD
    owned, walked = (
        (problem.keys, problem.queries) if owns_keys else (problem.queries, problem.keys)
    )
    visible = problem.visible_pairs / max(owned, 1)
    if problem.is_causal or problem.window:  # A tile walks all that any of its rows sees.
        positions = config.tile / (1 if owns_keys else problem.group)
        visible = min(visible + (positions + config.step) / 2, walked)
    steps = math.ceil(visible / config.step)
    if config.splits > 1:
        return max(cdiv(steps, config.splits), _LEAST_STEPS_IN_A_SPLIT)
    return steps * (problem.group if owns_keys else 1)
