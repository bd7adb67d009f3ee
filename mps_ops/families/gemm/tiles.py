"""Lists GEMM's tiles. On an Apple GPU, the rules choose among the named ones."""

from mps_ops.families.gemm.configs import (
    GemmConfig,
    GemvConfig,
    MppConfig,
    SimdgroupConfig,
    ThinConfig,
)

SHORT_16 = SimdgroupConfig(16, 64, 16, 1, 2)
SHORT_32 = SimdgroupConfig(32, 64, 16, 1, 2)
SMALL = SimdgroupConfig(32, 32, 32, 2, 2)
TINY = SimdgroupConfig(16, 16, 32, 1, 1)
NARROW = SimdgroupConfig(64, 32, 32, 2, 2)
SQUARE = SimdgroupConfig(64, 64, 16, 2, 2)
SQUARE_TWO_SIMDGROUPS = SimdgroupConfig(64, 64, 16, 1, 2)

SIMDGROUP_TILES = (
    SQUARE,
    NARROW,
    SQUARE_TWO_SIMDGROUPS,
    SHORT_32,
    SMALL,
    SHORT_16,
    TINY,
    SimdgroupConfig(48, 48, 32, 2, 2),  # metal-flash-attention's on M1 and M2
    SimdgroupConfig(32, 32, 8, 1, 1),  # metal-flash-attention's from M3 on
    # The rest have done well on the reference shapes on an NVIDIA GPU.
    SimdgroupConfig(128, 64, 16, 2, 2),
    SimdgroupConfig(128, 64, 16, 2, 2, prefetch=True),
    SimdgroupConfig(64, 128, 16, 1, 4, prefetch=True),
    SimdgroupConfig(64, 64, 16, 1, 2, prefetch=True),
    SimdgroupConfig(128, 64, 64, 2, 2, prefetch=True),
    SimdgroupConfig(64, 128, 64, 1, 4, prefetch=True),
    SimdgroupConfig(64, 64, 64, 2, 2, prefetch=True),
    SimdgroupConfig(96, 96, 16, 2, 2, prefetch=True),
    SimdgroupConfig(64, 64, 32, 2, 2, prefetch=True),
    SimdgroupConfig(48, 64, 32, 1, 4, prefetch=True),
    SimdgroupConfig(32, 32, 32, 2, 2, prefetch=True),
    SimdgroupConfig(16, 32, 64, 2, 2, prefetch=True),
    SimdgroupConfig(64, 64, 16, 2, 2, prefetch=True),
    SimdgroupConfig(96, 96, 16, 2, 2),
    SimdgroupConfig(128, 64, 32, 2, 2),
    SimdgroupConfig(32, 32, 64, 2, 2, prefetch=True),
)

MPP_SMALL = MppConfig(32, 32, 4)
MPP_SHORT = MppConfig(32, 64, 2)
MPP_SQUARE = MppConfig(64, 64, 2)
MPP_STAGED = MppConfig(64, 64, 4)

# From a PyTorch maintainer's public script for tuning MPP.
MPP_TILES = (
    MPP_SQUARE,
    MPP_SHORT,
    MPP_SMALL,
    MppConfig(32, 32, 2),
    MppConfig(64, 32, 2),
    MppConfig(32, 64, 4),
    MppConfig(64, 32, 4),
    MPP_STAGED,
    MppConfig(128, 32, 4),
    MppConfig(128, 64, 4),
    MppConfig(128, 128, 4),
)

GEMV_SHALLOW = GemvConfig(1, 4, 1, b_k_contiguous=True)
GEMV_DEEP = GemvConfig(1, 4, 4, b_k_contiguous=True)
GEMV_ACROSS = GemvConfig(1, 64, 8, b_k_contiguous=False)

GEMV_TILES = (
    GEMV_DEEP,
    GEMV_SHALLOW,
    GemvConfig(1, 2, 4, b_k_contiguous=True),
    GEMV_ACROSS,
    GemvConfig(1, 64, 16, b_k_contiguous=False),
    GemvConfig(1, 32, 16, b_k_contiguous=False),
    GemvConfig(1, 32, 8, b_k_contiguous=False),
)

THIN_8 = ThinConfig(8, 16, 4)
THIN_16 = ThinConfig(16, 16, 4)
THIN_8_WIDE = ThinConfig(8, 32, 8)
THIN_16_WIDE = ThinConfig(16, 32, 4)

THIN_TILES = (
    THIN_8,
    THIN_16,
    THIN_8_WIDE,
    THIN_16_WIDE,
    ThinConfig(16, 8, 8),
    ThinConfig(8, 32, 16),
)

TILES: tuple[GemmConfig, ...] = (*GEMV_TILES, *THIN_TILES, *SIMDGROUP_TILES, *MPP_TILES)
UNTUNED_TILES: tuple[GemmConfig, ...] = (
    *(GEMV_DEEP, GEMV_SHALLOW, GEMV_ACROSS),
    *(THIN_8, THIN_16, THIN_8_WIDE, THIN_16_WIDE),
    *(SQUARE, NARROW, SQUARE_TWO_SIMDGROUPS, SHORT_32, SMALL, SHORT_16, TINY),
    *(MPP_SQUARE, MPP_SHORT, MPP_SMALL),
)
