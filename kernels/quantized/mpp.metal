// Tiled GEMM with a packed weight, on MPP, in Metal 4.0. MPP's own 4-bit operands take no scales,
// so it multiplies staged tiles.
// Macros: KERNEL_NAME, SIMDGROUPS, TILE_M, _N and _K, A_ and B_K_CONTIGUOUS, A_VECTORIZED, the
// decoder's and the epilogue's.
#include "gemm/mpp_core.h"
#include "gemm/output.h"
#include "gemm/tile_loader.h"
#include "quantized/loader.h"

CONSTANT int THREADS = 32 * SIMDGROUPS;

using TileA = StagedTile<ELEMENT, TILE_M, TILE_K, 0, THREADS, A_K_CONTIGUOUS, A_VECTORIZED>;
using TileB = StagedTile<ELEMENT, TILE_N, TILE_K, 0, THREADS, B_K_CONTIGUOUS, true>;
using Core = MppCore<ELEMENT, TILE_M, TILE_N, SIMDGROUPS, !A_K_CONTIGUOUS, B_K_CONTIGUOUS>;

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* a, WEIGHT_BUFFERS(0), EPILOGUE_BUFFERS,
                 constant GemmParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint thread_index [[thread_index_in_threadgroup]]) {
  threadgroup TileA::Chunk stage_a[TileA::STAGE_CHUNKS];
  threadgroup TileB::Chunk stage_b[TileB::STAGE_CHUNKS];
  threadgroup float levels[LEVELS];

  const uint2 origin = tile_of(group, params) * uint2(TILE_N, TILE_M);
  if (origin.y >= params.m) {
    return;
  }
  const BatchPosition batch(params, group.z);

  const Weight weight = {WEIGHT_OPERANDS(0)};
  stage_levels(weight, levels, thread_index);
  TileLoader<TileA> loader_a(a + batch.offset(params.a), params.a.row, params.a.column, origin.y,
                             params.m, stage_a, thread_index);
  PackedLoader<TileB, THREADS> loader_b(weight, levels, batch, origin.x, stage_b, thread_index);
  const GemmEpilogue epilogue(EPILOGUE_OPERANDS, layout_of(batch));
  Core::run_staged<TILE_K>(loader_a, loader_b, batch.depth(), epilogue, origin,
                           uint2(params.n, params.m));
}
