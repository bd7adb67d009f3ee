// Multiplies one row by a matrix. A threadgroup computes TILE_N outputs. Its threads read
// neighbouring patches of b, in either layout, and reduce their sums at the end.
// Macros: TILE_N, SIMDGROUPS, KERNEL_NAME, A_ and B_K_CONTIGUOUS, A_ and B_VECTORIZED, A_ and
// B_PACKED, and the epilogue's.
#include "gemm/packed_patch_loader.h"
#include "gemm/shared_sums.h"

CONSTANT int THREADS = 32 * SIMDGROUPS;
CONSTANT int WIDTH = 16 / sizeof(ELEMENT);
CONSTANT int COLUMNS = B_K_CONTIGUOUS ? TILE_N : WIDTH;  // of one thread
CONSTANT int LANES_ACROSS = TILE_N / COLUMNS;
CONSTANT int STEP = THREADS / LANES_ACROSS * WIDTH;  // how much of k a threadgroup reads at once

using LoaderA = AnyPatchLoader<ELEMENT, 1, WIDTH, A_K_CONTIGUOUS, A_VECTORIZED, A_PACKED>;
using LoaderB = AnyPatchLoader<ELEMENT, COLUMNS, WIDTH, B_K_CONTIGUOUS, B_VECTORIZED, B_PACKED>;

template <bool PARTIAL>
METAL_FUNC void accumulate(thread float* sums, thread LoaderA& a, thread LoaderB& b, uint k,
                           uint end) {
  b.fetch<PARTIAL>(k, end);
  a.fetch<PARTIAL>(k, end);
  UNROLL
  for (int j = 0; j < WIDTH; ++j) {
    UNROLL
    for (int column = 0; column < COLUMNS; ++column) {
      sums[column] = fma(float(a.at(0, j)), float(b.at(column, j)), sums[column]);
    }
  }
}

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* a, device const ELEMENT* b, EPILOGUE_BUFFERS,
                 constant GemmParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float shared_sums[SIMDGROUPS * TILE_N];

  const uint2 origin = uint2(group.x * TILE_N, group.y);
  const BatchPosition batch(params, group.z);
  const uint depth = batch.depth();
  const uint thread_index = 32 * simdgroup_index + lane;
  const uint first_column = lane % LANES_ACROSS * COLUMNS;

  LoaderA loader_a(a + batch.offset(params.a), params.a.row, params.a.column, origin.y, params.m);
  LoaderB loader_b(b + batch.offset(params.b), params.b.column, params.b.row,
                   origin.x + first_column, params.n);

  float sums[COLUMNS] = {};
  uint k = thread_index / LANES_ACROSS * WIDTH;
  for (; k + WIDTH <= depth; k += STEP) {
    accumulate<false>(sums, loader_a, loader_b, k, depth);
  }
  if (k < depth) {
    accumulate<true>(sums, loader_a, loader_b, k, depth);
  }

  UNROLL
  for (int column = 0; column < COLUMNS; ++column) {
    UNROLL
    for (int distance = LANES_ACROSS; distance < 32; distance *= 2) {
      sums[column] += simd_shuffle_xor(sums[column], ushort(distance));
    }
    if (lane < LANES_ACROSS) {
      shared_sums[simdgroup_index * TILE_N + first_column + column] = sums[column];
    }
  }
  finish_shared_sums<SIMDGROUPS, 1, TILE_N>(shared_sums,
                                            GemmEpilogue(EPILOGUE_OPERANDS, layout_of(batch)),
                                            origin, uint2(params.n, params.m), thread_index);
}
