// Multiplies TILE_M rows by a packed weight. A threadgroup computes TILE_N outputs of each.
// Macros: KERNEL_NAME, A_VECTORIZED, A_K_CONTIGUOUS, the core's and the epilogue's.
#include "gemm/patch_loader.h"
#include "gemm/shared_sums.h"
#include "quantized/gemv_core.h"

CONSTANT int THREADS = 32 * SIMDGROUPS;

using Inputs = PatchLoader<ELEMENT, TILE_M, RUN, true, (A_K_CONTIGUOUS && A_VECTORIZED)>;

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* a, WEIGHT_BUFFERS(0), EPILOGUE_BUFFERS,
                 constant GemmParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float shared_sums[SIMDGROUPS * TILE_M * TILE_N];
  threadgroup float levels[LEVELS];

  const uint2 origin = uint2(group.x * TILE_N, group.y * TILE_M);
  const BatchPosition batch(params, group.z);
  const uint thread_index = 32 * simdgroup_index + lane;

  const Weight weight = {WEIGHT_OPERANDS(0)};
  stage_levels(weight, levels, thread_index);
  GemvCore core(simdgroup_index, lane);
  Inputs inputs(a + batch.offset(params.a), params.a.row, params.a.column, origin.y, params.m);
  GemvCore::Weights weights(weight, batch, origin.x + core.first_column(), 1);

  core.multiply(inputs, weights, levels, batch.depth());
  core.publish(shared_sums);
  finish_shared_sums<SIMDGROUPS, TILE_M, TILE_N>(shared_sums,
                                                 GemmEpilogue(EPILOGUE_OPERANDS, layout_of(batch)),
                                                 origin, uint2(params.n, params.m), thread_index);
}
