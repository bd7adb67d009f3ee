"""Says which tile the cost model starts from for a convolution, and when stock may win."""

from collections.abc import Iterator

from mps_ops.families.conv import tiles
from mps_ops.families.conv.problem import ConvPass, ConvProblem
from mps_ops.families.conv.work import memory_bytes
from mps_ops.families.gemm import heuristics
from mps_ops.families.gemm import tiles as gemm_tiles
from mps_ops.families.gemm.heuristics import Choice
from mps_ops.runtime.device import Device

# MLX takes Winograd from 4096 pixels and 128 channels. Ours has smaller blocks, which cost less
# accuracy but save less, so it needs more channels to pay for its transforms.
_MIN_PIXELS_FOR_WINOGRAD = 4096
_MIN_CHANNELS_FOR_WINOGRAD = 512


def preferred_tiles(problem: ConvProblem, device: Device) -> Iterator[Choice]:
    shape = problem.shape
    if shape.is_depthwise:
        reason = "depthwise: the largest block that fits, as rows and columns share their inputs"
        yield from ((tile, reason) for tile in tiles.DEFAULT_DEPTHWISE)
    if problem.n <= 16:
        tile = tiles.COLUMNS_8 if problem.n <= 8 else tiles.COLUMNS_16
        yield tile, "few filters, for which MLX has such a tile too"
    if device.family >= heuristics.FAMILY_WITH_MATRIX_UNITS:
        yield gemm_tiles.MPP_STAGED, "64 channels of 64 pixels, as in PyTorch's MPP convolution"
    elif (
        problem.m >= _MIN_PIXELS_FOR_WINOGRAD
        and min(shape.channels, shape.filters) >= _MIN_CHANNELS_FOR_WINOGRAD
    ):
        yield tiles.WINOGRAD, "a large 3 x 3 layer, as in MLX"
    if problem.n > 32 and (problem.m >= 8192 or problem.role is ConvPass.WEIGHT_GRAD):
        yield gemm_tiles.SQUARE, "MLX's tile from 8192 pixels"
    yield gemm_tiles.SMALL, "MLX's tile for smaller images"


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
    """Few filters underfill a unit."""
    elements = memory_bytes(problem) // problem.dtype.itemsize
    return problem.n > 16 and heuristics.gains_from_matrix_units(problem, elements)
