"""Counts what each kind of convolution kernel does, for the cost model."""

import math

from mps_ops.families.conv.configs import WINOGRAD_PLANES, DepthwiseConfig, WinogradConfig
from mps_ops.families.conv.depthwise import CHANNELS, slice_count
from mps_ops.families.conv.problem import ConvPass, ConvProblem
from mps_ops.families.gemm.configs import SIMDGROUP_WIDTH, GemmConfig
from mps_ops.families.gemm.problem import GemmProblem, OperandLayout
from mps_ops.families.gemm.work import Operand, work_of
from mps_ops.registry.cost import LOAD, SETUP, STORE, Work, summing
from mps_ops.runtime.device import Device
from mps_ops.runtime.integers import cdiv

_MOST_UNROLLED_PIXELS = 18  # see kernels/conv/depthwise.metal
_MISSES_OF_A_WINDOW = 0.25  # The core's own cache serves the rest.


def memory_bytes(problem: ConvProblem) -> int:
    """Counts the tensors' own sizes, since windows overlap."""
    shapes = map(problem.shape.of, ("input", "weight", "output"))
    return sum(map(math.prod, shapes)) * problem.dtype.itemsize


def implicit(problem: ConvProblem, tile: GemmConfig, device: Device) -> Work:
    gathers_weight = problem.gathers and problem.role is ConvPass.TRANSPOSED
    operands = Operand(problem.a, problem.gathers), Operand(problem.b, gathers_weight)
    work = work_of(problem, tile, operands, device.rates)
    # K is that of a transposed convolution's largest phase. The others have fewer taps.
    share = problem.flops / max(2 * problem.batch * problem.m * problem.n * problem.k, 1)
    share = min(share, 1) if gathers_weight and share else 1
    return work._replace(
        memory_bytes=memory_bytes(problem), steps=work.steps * share, imbalance=1 / share
    )


def depthwise(problem: ConvProblem, tile: DepthwiseConfig, device: Device) -> list[Work]:
    rates, shape, (down, across) = device.rates, problem.shape, problem.window_axes
    simdgroups, pixels = tile.threads // SIMDGROUP_WIDTH, tile.tile_m * tile.tile_n
    blocks = shape.images * cdiv(down.outputs, tile.tile_m) * cdiv(across.outputs, tile.tile_n)
    length = (tile.tile_n - 1) * across.stride + across.reach
    lines = (tile.tile_m - 1) * down.stride + down.taps
    loads = length + tile.tile_n * (problem.role is ConvPass.WEIGHT_GRAD)
    loaded_bytes = loads * 4 * SIMDGROUP_WIDTH * problem.dtype.itemsize
    work = Work(
        cdiv(shape.groups, CHANNELS) * cdiv(blocks, 4 * simdgroups) * problem.batch // shape.groups,
        simdgroups,
        registers=18 + 4 * (length + pixels) + 2 * across.taps,
        threadgroup_bytes=tile.threadgroup_bytes(problem),
        memory_bytes=memory_bytes(problem),
        steps=lines,
        instructions=LOAD * loads + 4 * pixels * across.taps * down.taps / lines,
        on_core_cycles=loaded_bytes / rates.on_core_bandwidth,
        cache_cycles=_MISSES_OF_A_WINDOW * loaded_bytes / rates.cache_bandwidth,
        waits=1 if lines * length > _MOST_UNROLLED_PIXELS else 1 / lines,
        other_instructions=STORE * pixels + LOAD * down.taps * across.taps,
        other_waits=2,
    )
    if problem.role is not ConvPass.WEIGHT_GRAD:
        return [work]
    slices = slice_count(problem, tile, device)
    threadgroups = cdiv(shape.groups, CHANNELS) * down.taps * cdiv(slices, simdgroups)
    work = work._replace(threadgroups=threadgroups, steps=cdiv(blocks, 4 * slices), waits=1)
    return [work, summing(problem.m * shape.groups, slices / 8, device)]


def winograd(problem: ConvProblem, config: WinogradConfig, device: Device) -> list[Work]:
    itemsize, k, n = problem.dtype.itemsize, problem.k // 9, problem.n
    blocks = problem.shape.images * math.prod(cdiv(x.outputs, 2) for x in problem.window_axes)
    layouts = OperandLayout(True, True), OperandLayout(problem.role is ConvPass.FORWARD, True)
    planes = GemmProblem(blocks, n, k, WINOGRAD_PLANES, problem.dtype, *layouts)
    operands = Operand(layouts[0]), Operand(layouts[1])
    multiply = work_of(planes, config.multiplier, operands, device.rates)
    sums = WINOGRAD_PLANES * blocks * n * (4 - itemsize)  # They are wider than it counts on.

    def transform(items: int, size: int) -> Work:
        """A thread takes four items, each of which moves `size` bytes."""
        cycles = 4 * SIMDGROUP_WIDTH * size / device.rates.cache_bandwidth
        work = Work(cdiv(items, 512), simdgroups=4, registers=64, threadgroup_bytes=0, steps=1)
        return work._replace(memory_bytes=items * size, instructions=2 * SETUP, cache_cycles=cycles)

    return [
        multiply._replace(memory_bytes=multiply.memory_bytes + sums),
        transform(k * n, (9 + WINOGRAD_PLANES) * itemsize),
        transform(blocks * k, (4 + WINOGRAD_PLANES) * itemsize),
        transform(blocks * n, 4 * WINOGRAD_PLANES + 4 * itemsize),
    ]
