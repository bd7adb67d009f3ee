"""Says how to launch MLX's implicit GEMM, for tests and benchmarks. All is in channels_last."""

import struct

from torch import Tensor

from mps_ops.codegen.assembly import METAL_TYPES
from mps_ops.families.conv.problem import ConvShape
from mps_ops.runtime.integers import cdiv
from tools.mlx_gemm import SteelTile
from tools.peers import PeerLaunch, mlx_source

_HEADERS = "complex.h", "steel/conv/conv.h", "steel/conv/kernels/steel_conv.h"
_FEW_CHANNELS = 4

# These are the ones that MLX ships.
TILES = [
    *(SteelTile(m, n, 16, 2, 2) for m in (32, 64) for n in (32, 64)),
    *(SteelTile(m, 8, 16, 4, 1) for m in (32, 64)),
]


def takes_winograd(shape: ConvShape) -> bool:
    """Returns whether MLX would use its Winograd kernels, which it ships only compiled."""
    windows = {(axis.taps, axis.stride, axis.dilation) for axis in shape.window_axes}
    is_wide = (
        shape.channels % 32 == shape.filters % 32 == 0 and shape.channels + shape.filters >= 256
    )
    pixels = shape.images * shape.down.size * shape.across.size
    return windows == {(3, 1, 1)} and shape.groups == 1 and is_wide and pixels >= 4096


def implicit(
    shape: ConvShape, input: Tensor, weight: Tensor, out: Tensor, tile: SteelTile
) -> PeerLaunch:
    """The channels must be 4 at most, or a multiple of 16, and in one group."""
    images, channels, filters, _, down, across = shape
    m, taps = images * down.outputs * across.outputs, down.taps * across.taps
    few = channels if channels <= _FEW_CHANNELS else 0
    steps = cdiv(taps * (4 if few == 3 else channels), tile.k)
    is_small = not few and max(down.taps, across.taps) <= 16
    kernel = f"implicit_gemm_conv_2d<{METAL_TYPES[input.dtype]}, {tile}, {few}, {int(is_small)}>"
    sizes, lengths, strides, dilations, padding, _ = zip(down, across, strict=True)
    # These are the layouts of MLXConvParams<2> and steel::ImplicitGemmConv2DParams.
    of_conv = struct.pack(
        "17i12qi?3x",
        *(images, channels, filters, *sizes, *lengths, down.outputs, across.outputs),
        *(*strides, *padding, *dilations, 1, 1),
        *(stride for tensor in (input, weight, out) for stride in _strides_in_bhwc(tensor)),
        *(1, False),
    )
    step_x, step_y = channels * across.dilation, channels * across.size * down.dilation
    back_x, back_y = (across.taps - 1) * step_x, (down.taps - 1) * step_y
    groups = cdiv(filters, tile.n), cdiv(m, tile.m)
    jumps = step_x, step_y - back_x, tile.k - back_y - back_x
    of_gemm = struct.pack("10i", m, filters, taps * channels, steps, *jumps, *groups, 0)
    arguments: list[Tensor | bytes | None] = [input, weight, out, of_conv, of_gemm]
    return PeerLaunch(mlx_source(kernel, *_HEADERS), {}, arguments, groups, tile.group_size)


def _strides_in_bhwc(tensor: Tensor) -> tuple[int, int, int, int]:
    _, channels, height, width = tensor.shape
    return height * width * channels, width * channels, channels, 1
