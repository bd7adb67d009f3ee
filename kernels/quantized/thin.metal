// Multiplies a few rows by a packed weight, which lanes dequantize straight into fragments.
// A threadgroup computes one TILE_M x TILE_N tile, and its SIMDGROUPS interleave along k.
//
// It is gemm/thin.metal transposed. The weight is the left factor, so that a lane's two elements
// share a row and a scale. In the j-th matmul of a step, column c of its fragment is
// k = c * HALF_RUN + j.
// Macros: those, KERNEL_NAME, A_VECTORIZED, A_K_CONTIGUOUS, the decoder's and the epilogue's.
#include "gemm/fragment_of.h"
#include "gemm/patch_loader.h"
#include "gemm/shared_sums.h"
#include "quantized/row_reader.h"

CONSTANT int THREADS = 32 * SIMDGROUPS;
CONSTANT int HALF_RUN = 16;
CONSTANT int STEP = 8 * HALF_RUN;
CONSTANT int DOWN = TILE_N / 8;
CONSTANT int ACROSS = TILE_M / 8;

using Inputs = PatchLoader<ELEMENT, 2 * ACROSS, HALF_RUN, true, (A_K_CONTIGUOUS && A_VECTORIZED)>;
using Weights = RowReader<DOWN, 2 * HALF_RUN>;

METAL_FUNC void accumulate(thread simdgroup_float8x8* sums, thread const Inputs& inputs,
                           thread const Weights& weights, Levels levels) {
  UNROLL
  for (int j = 0; j < HALF_RUN; ++j) {
    UNROLL
    for (int i = 0; i < DOWN * ACROSS; ++i) {
      thread const Decoder<2 * HALF_RUN>& run = weights.runs[i / ACROSS];
      const int row = i % ACROSS * 2;
      simdgroup_multiply_accumulate(
          sums[i], fragment_of(dequantized(run, j, levels), dequantized(run, HALF_RUN + j, levels)),
          fragment_of(inputs.at(row, j), inputs.at(row + 1, j)), sums[i]);
    }
  }
}

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* a, WEIGHT_BUFFERS(0), EPILOGUE_BUFFERS,
                 constant GemmParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float shared_sums[SIMDGROUPS * TILE_M * TILE_N];
  threadgroup float levels[LEVELS];

  const uint2 origin = uint2(group.x * TILE_N, group.y * TILE_M);
  const BatchPosition batch(params, group.z);
  const uint depth = batch.depth();
  const uint thread_index = 32 * simdgroup_index + lane;
  const uint2 owned = owned_by(lane);
  const uint first_row = owned.x * ACROSS;

  const Weight weight = {WEIGHT_OPERANDS(0)};
  stage_levels(weight, levels, thread_index);
  Inputs inputs(a + batch.offset(params.a), params.a.row, params.a.column, origin.y + first_row,
                params.m);
  Weights weights(weight, batch, origin.x + owned.y, 8);

  simdgroup_float8x8 sums[DOWN * ACROSS];
  UNROLL
  for (int i = 0; i < DOWN * ACROSS; ++i) {
    sums[i] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  }
  // Past the end the inputs are zeros, and the last run of weights is read again.
  for (uint k = simdgroup_index * STEP; k < depth; k += SIMDGROUPS * STEP) {
    weights.fetch(min(k + owned.x * HALF_RUN, depth - 2 * HALF_RUN));
    inputs.fetch<true>(k + owned.y * HALF_RUN, depth);
    accumulate(sums, inputs, weights, levels);
  }

  UNROLL
  for (int i = 0; i < DOWN * ACROSS; ++i) {
    const uint row = simdgroup_index * TILE_M + first_row + i % ACROSS * 2;
    threadgroup float* first = shared_sums + row * TILE_N + i / ACROSS * 8 + owned.y;
    first[0] = sums[i].thread_elements()[0];
    first[TILE_N] = sums[i].thread_elements()[1];
  }
  finish_shared_sums<SIMDGROUPS, TILE_M, TILE_N>(shared_sums,
                                                 GemmEpilogue(EPILOGUE_OPERANDS, layout_of(batch)),
                                                 origin, uint2(params.n, params.m), thread_index);
}
