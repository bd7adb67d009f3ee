// Finishes a tile whose range of k was shared among the simdgroups of a threadgroup.
#pragma once

#include "gemm/output.h"

// `sums` is [SHARES][ROWS][COLUMNS], and `origin` the tile's (column, row) in the output.
template <int SHARES, int ROWS, int COLUMNS>
METAL_FUNC void finish_shared_sums(threadgroup const float* sums,
                                   thread const GemmEpilogue& epilogue, uint2 origin, uint2 size,
                                   uint thread_index) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint index = thread_index; index < ROWS * COLUMNS; index += 32 * SHARES) {
    const uint2 at = origin + uint2(index % COLUMNS, index / COLUMNS);
    if (at.x < size.x && at.y < size.y) {
      float total = 0.0f;
      UNROLL
      for (int share = 0; share < SHARES; ++share) {
        total += sums[share * ROWS * COLUMNS + index];
      }
      epilogue.finish(total, at.y, at.x);
    }
  }
}
