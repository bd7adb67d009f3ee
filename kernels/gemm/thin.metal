// Multiplies a few rows by a matrix. A threadgroup computes one TILE_M x TILE_N tile, and its
// SIMDGROUPS interleave along k. Nothing is staged: lanes fill fragments with 16-byte loads.
//
// That works because a matmul does not care which k and which n a fragment's rows and columns
// stand for. In the j-th matmul of a step, row r of b's fragment is k = r * WIDTH + j. And a
// lane's pairs of columns, one from each fragment, are neighbours in the output.
// Macros: those, KERNEL_NAME, A_ and B_K_CONTIGUOUS, A_ and B_VECTORIZED, A_ and B_PACKED, and the
// epilogue's.
#include "gemm/fragment_of.h"
#include "gemm/packed_patch_loader.h"
#include "gemm/shared_sums.h"

CONSTANT int THREADS = 32 * SIMDGROUPS;
CONSTANT int WIDTH = 16 / sizeof(ELEMENT);
CONSTANT int STEP = 8 * WIDTH;
CONSTANT int DOWN = TILE_M / 8;
CONSTANT int ACROSS = TILE_N / 8;

// A lane's rows of a lie 8 apart, so no load can run along them.
using LoaderA = AnyPatchLoader<ELEMENT, DOWN, 2 * WIDTH, true, (A_K_CONTIGUOUS && A_VECTORIZED),
                               (A_K_CONTIGUOUS && A_PACKED)>;
using LoaderB = AnyPatchLoader<ELEMENT, 2 * ACROSS, WIDTH, B_K_CONTIGUOUS, B_VECTORIZED, B_PACKED>;

template <bool PARTIAL>
METAL_FUNC void accumulate(thread simdgroup_float8x8* sums, thread LoaderA& a, thread LoaderB& b,
                           uint2 owned, uint k, uint end) {
  b.fetch<PARTIAL>(k + owned.y * WIDTH, end);
  a.fetch<PARTIAL>(k + owned.x * WIDTH, end);
  UNROLL
  for (int j = 0; j < WIDTH; ++j) {
    UNROLL
    for (int i = 0; i < DOWN * ACROSS; ++i) {
      const int row = i / ACROSS;
      const int column = i % ACROSS * 2;
      simdgroup_multiply_accumulate(sums[i], fragment_of(a.at(row, j), a.at(row, WIDTH + j)),
                                    fragment_of(b.at(column, j), b.at(column + 1, j)), sums[i]);
    }
  }
}

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* a, device const ELEMENT* b, EPILOGUE_BUFFERS,
                 constant GemmParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float shared_sums[SIMDGROUPS * TILE_M * TILE_N];

  const uint2 origin = uint2(group.x * TILE_N, group.y * TILE_M);
  const BatchPosition batch(params, group.z);
  const uint depth = batch.depth();
  const uint2 owned = owned_by(lane);
  const uint first_column = owned.x * ACROSS;

  LoaderA loader_a(a + batch.offset(params.a), params.a.row, params.a.column, origin.y + owned.y,
                   params.m, 8);
  LoaderB loader_b(b + batch.offset(params.b), params.b.column, params.b.row,
                   origin.x + first_column, params.n);

  simdgroup_float8x8 sums[DOWN * ACROSS];
  UNROLL
  for (int i = 0; i < DOWN * ACROSS; ++i) {
    sums[i] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  }
  uint k = simdgroup_index * STEP;
  for (; k + STEP <= depth; k += SIMDGROUPS * STEP) {
    accumulate<false>(sums, loader_a, loader_b, owned, k, depth);
  }
  if (k < depth) {
    accumulate<true>(sums, loader_a, loader_b, owned, k, depth);
  }

  UNROLL
  for (int i = 0; i < DOWN * ACROSS; ++i) {
    const uint row = simdgroup_index * TILE_M + i / ACROSS * 8 + owned.y;
    threadgroup float* pair = shared_sums + row * TILE_N + first_column + i % ACROSS * 2;
    pair[0] = sums[i].thread_elements()[0];
    pair[1] = sums[i].thread_elements()[1];
  }
  finish_shared_sums<SIMDGROUPS, TILE_M, TILE_N>(
      shared_sums, GemmEpilogue(EPILOGUE_OPERANDS, layout_of(batch)), origin,
      uint2(params.n, params.m), 32 * simdgroup_index + lane);
}
