"""Lists convolution's tiles. On an Apple GPU, the rules choose among the named ones."""

from mps_ops.families.conv.configs import DepthwiseConfig, WinogradConfig
from mps_ops.families.gemm import tiles
from mps_ops.families.gemm.configs import GemmConfig, MppConfig, SimdgroupConfig
from mps_ops.families.gemm.tiles import MPP_SMALL, MPP_STAGED, NARROW, SMALL, SQUARE, TINY

COLUMNS_8 = SimdgroupConfig(64, 8, 32, 4, 1)
COLUMNS_16 = SimdgroupConfig(64, 16, 32, 4, 1)

IMPLICIT_TILES = (
    SQUARE,
    SMALL,
    TINY,
    NARROW,
    COLUMNS_8,
    COLUMNS_16,
    # The rest have done well on the reference convolutions on an NVIDIA GPU.
    SimdgroupConfig(128, 64, 64, 2, 2, prefetch=True),
    SimdgroupConfig(64, 128, 64, 1, 4, prefetch=True),
    SimdgroupConfig(128, 64, 32, 2, 2, prefetch=True),
    SimdgroupConfig(128, 64, 16, 2, 2, prefetch=True),
    SimdgroupConfig(64, 64, 64, 2, 2, prefetch=True),
    SimdgroupConfig(64, 64, 32, 2, 2, prefetch=True),
    SimdgroupConfig(32, 32, 32, 2, 2, prefetch=True),
    SimdgroupConfig(16, 32, 64, 2, 2, prefetch=True),
    SimdgroupConfig(96, 96, 32, 2, 2, prefetch=True),
    SimdgroupConfig(48, 64, 32, 1, 4, prefetch=True),
    SimdgroupConfig(192, 8, 64, 4, 1),
    SimdgroupConfig(64, 64, 8, 2, 2),
    SimdgroupConfig(64, 64, 16, 2, 2, prefetch=True),
    SimdgroupConfig(128, 64, 32, 2, 2),
)

IMPLICIT_MPP_TILES = (MPP_STAGED, MPP_SMALL, MppConfig(64, 32, 4), MppConfig(128, 64, 4))

DEFAULT_DEPTHWISE = (DepthwiseConfig(2, 4), DepthwiseConfig(1, 4), DepthwiseConfig(1, 2))
DEPTHWISE_TILES = (
    *DEFAULT_DEPTHWISE,
    DepthwiseConfig(1, 7),
    DepthwiseConfig(2, 7),
    DepthwiseConfig(4, 4),
)

WINOGRAD = WinogradConfig.on(SQUARE)
WINOGRAD_TILES = (
    WINOGRAD,
    WinogradConfig(128, 64, 64, 2, 2, prefetch=True),
    WinogradConfig(64, 128, 64, 1, 4, prefetch=True),
    WinogradConfig(64, 64, 32, 2, 2, prefetch=True),
)

TILES: tuple[GemmConfig, ...] = (
    *DEPTHWISE_TILES,
    *IMPLICIT_TILES,
    *IMPLICIT_MPP_TILES,
    *WINOGRAD_TILES,
)
UNTUNED_TILES = (*tiles.UNTUNED_TILES, MPP_STAGED, COLUMNS_8, COLUMNS_16, *DEFAULT_DEPTHWISE)
