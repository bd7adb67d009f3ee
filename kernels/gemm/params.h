// out(m, n) = a(m, k) * b(k, n), once for each position in a batch. Python packs these structs by
// reading this text. Offsets are 32-bit: the planner refuses tensors that span 2^31 elements.
#pragma once

#include "strided.h"

CONSTANT int BATCH_AXES = 6;

// Strides in elements. A stride of 0 broadcasts.
struct MatrixStrides {
  uint row;
  uint column;
  uint batch[BATCH_AXES];
};

struct GemmParams {
  uint m;
  uint n;
  uint k;
  uint last_k;      // split-K makes its slices the outermost axis of the batch. The last is short,
  uint last_slice;  // and starts at this position in the batch
  uint swizzle_log;
  uint batch_axes;
  uint batch_sizes[BATCH_AXES];  // innermost first
  MatrixStrides a;
  MatrixStrides b;
  MatrixStrides out;  // its columns are adjacent
};

// Returns a threadgroup's tile, as (column, row). Threadgroups go down 2^swizzle_log rows
// before they go across, and so find b in the cache. The last band of rows may hang over the edge.
METAL_FUNC uint2 tile_of(uint3 group, constant GemmParams& params) {
  const uint within_band = group.x & ((1u << params.swizzle_log) - 1);
  return uint2(group.x >> params.swizzle_log, (group.y << params.swizzle_log) + within_band);
}

// Says which matrix of the batch a threadgroup works on.
struct BatchPosition {
  constant GemmParams* params;
  uint index;

  METAL_FUNC BatchPosition(constant GemmParams& gemm, uint index_in_batch) thread {
    params = &gemm;
    index = index_in_batch;
  }

  METAL_FUNC uint depth() const thread {
    return index >= params->last_slice ? params->last_k : params->k;
  }

  METAL_FUNC uint offset(constant MatrixStrides& strides) const thread {
    return offset_of(index, params->batch_axes, params->batch_sizes, strides.batch);
  }
};
