"""Guesses the best tiles for a convolution. No guess has been measured on an Apple GPU."""

import math
from collections.abc import Iterator

from mps_ops.families.conv import tiles
from mps_ops.families.conv.configs import DepthwiseConfig
from mps_ops.families.conv.problem import ConvPass, ConvProblem
from mps_ops.families.gemm import heuristics
from mps_ops.families.gemm import tiles as gemm_tiles
from mps_ops.families.gemm.heuristics import Choice
from mps_ops.runtime.device import Device

# MLX takes Winograd from 4096 pixels and 128 channels. Ours has smaller blocks, which cost less
# accuracy but save less, so it needs more channels to pay for its transforms.
_MIN_PIXELS_FOR_WINOGRAD = 4096
_MIN_CHANNELS_FOR_WINOGRAD = 512
_MOST_UNROLLED_TAPS = 9  # see kernels/conv/depthwise.metal
_MOST_HELD_PIXELS = 18  # of four channels, by one thread of an M1 or M2


def preferred_tiles(problem: ConvProblem, device: Device) -> Iterator[Choice]:
    shape = problem.shape
    if shape.is_depthwise:
        reason = "depthwise: the largest block that fits, as rows and columns share their inputs"
        yield from ((tile, reason) for tile in _depthwise_tiles(problem, device))
    if problem.n <= 16:
        tile = tiles.COLUMNS_8 if problem.n <= 8 else tiles.COLUMNS_16
        yield tile, "few filters, for which MLX has such a tile too"
    if device.family >= heuristics.FAMILY_WITH_MATRIX_UNITS:
        rule = gemm_tiles.MPP_STAGED, "64 channels of 64 pixels, as in PyTorch's MPP convolution"
        yield heuristics.shrunk(rule, [gemm_tiles.MPP_SMALL], problem, device)
    elif (
        problem.m >= _MIN_PIXELS_FOR_WINOGRAD
        and min(shape.channels, shape.filters) >= _MIN_CHANNELS_FOR_WINOGRAD
    ):
        yield tiles.WINOGRAD, "a large 3 x 3 layer, as in MLX"
    if problem.n > 32 and (problem.m >= 8192 or problem.role is ConvPass.WEIGHT_GRAD):
        yield gemm_tiles.SQUARE, "MLX's tile from 8192 pixels"
    yield heuristics.shrunk(
        (gemm_tiles.SMALL, "MLX's tile for smaller images"), [gemm_tiles.TINY], problem, device
    )


def _depthwise_tiles(problem: ConvProblem, device: Device) -> list[DepthwiseConfig]:
    """Returns the tiles that leave a threadgroup for each core, and always the smallest."""
    work = problem.batch * (problem.k if problem.role is ConvPass.WEIGHT_GRAD else problem.m)
    *others, smallest = tiles.DEFAULT_DEPTHWISE
    larger = [
        tile
        for tile in others
        if 4 * tile.threads * tile.tile_m * tile.tile_n * device.cores <= work
        and not _would_spill(tile, problem, device)
    ]
    return [*larger, smallest]


def _would_spill(tile: DepthwiseConfig, problem: ConvProblem, device: Device) -> bool:
    """The forward kernel unrolls a small window's rows, and so may hold all its inputs at once."""
    down, across = problem.window_axes
    is_unrolled = (
        problem.role is ConvPass.FORWARD and down.taps * across.taps <= _MOST_UNROLLED_TAPS
    )
    lines = (tile.tile_m - 1) * down.stride + down.taps
    pixels = lines * ((tile.tile_n - 1) * across.stride + across.taps)
    return device.has_fixed_registers and is_unrolled and pixels > _MOST_HELD_PIXELS


def aten_may_be_faster(problem: ConvProblem, device: Device) -> bool:
    """metalBLAS found ATen level on large 3 x 3 layers. Tiny groups fill little of any tile."""
    if problem.shape.is_depthwise:
        smallest = tiles.DEFAULT_DEPTHWISE[-1]
        return bool(smallest.rejection(problem, device) or smallest.mismatch(problem))
    if problem.shape.groups > 1 and problem.n < 8:
        return True
    is_large = problem.flops >= heuristics.LEAST_FLOPS_FOR_ATEN
    return (
        is_large and problem.n >= 64 and min(problem.m, problem.k) >= heuristics.LEAST_SIDE_FOR_ATEN
    )


def gains_from_matrix_units(problem: ConvProblem) -> bool:
    """Counts the tensors' own sizes, since windows overlap. Few filters underfill a unit."""
    elements = sum(math.prod(problem.shape.of(name)) for name in ("input", "weight", "output"))
    return problem.n > 16 and heuristics.gains_from_matrix_units(problem, elements)
