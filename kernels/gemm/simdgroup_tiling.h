// A threadgroup divides one TILE_M x TILE_N tile among SIMDGROUPS_M x SIMDGROUPS_N simdgroups,
// and stages its operands in steps of TILE_K.
// Macros: those, ELEMENT, A_ and B_K_CONTIGUOUS, A_ and B_VECTORIZED, A_ and B_PACKED.
#pragma once

#include "gemm/simdgroup_core.h"

CONSTANT int THREADS = 32 * SIMDGROUPS_M * SIMDGROUPS_N;
CONSTANT int SHARE_M = TILE_M / SIMDGROUPS_M;
CONSTANT int SHARE_N = TILE_N / SIMDGROUPS_N;

// An operand that must be transposed on its way into a matrix takes MLX's padding of 16 bytes, and
// the other PyTorch's of 8 elements. For 16-bit types the two are the same.
CONSTANT int PADDING_A = A_K_CONTIGUOUS ? 8 : 16 / sizeof(ELEMENT);
CONSTANT int PADDING_B = B_K_CONTIGUOUS ? 16 / sizeof(ELEMENT) : 8;

using TileA = StagedTile<ELEMENT, TILE_M, TILE_K, PADDING_A, THREADS, A_K_CONTIGUOUS,
                         (A_VECTORIZED || A_PACKED)>;
using TileB = StagedTile<ELEMENT, TILE_N, TILE_K, PADDING_B, THREADS, B_K_CONTIGUOUS,
                         (B_VECTORIZED || B_PACKED)>;
using Core = SimdgroupCore<ELEMENT, SHARE_M, SHARE_N, TILE_K>;

METAL_FUNC uint2 corner_of(uint simdgroup_index) {
  return uint2(simdgroup_index % SIMDGROUPS_N * SHARE_N, simdgroup_index / SIMDGROUPS_N * SHARE_M);
}
