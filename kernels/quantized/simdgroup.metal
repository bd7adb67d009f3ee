// Tiled GEMM with a packed weight, on simdgroup matrices.
// Macros: KERNEL_NAME, PREFETCH, the tiling's, the decoder's and the epilogue's.
#include "gemm/output.h"
#include "gemm/simdgroup_tiling.h"
#include "gemm/tile_loader.h"
#include "quantized/loader.h"

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* a, WEIGHT_BUFFERS(0), EPILOGUE_BUFFERS,
                 constant GemmParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup TileA::Chunk stage_a[TileA::STAGE_CHUNKS];
  threadgroup TileB::Chunk stage_b[TileB::STAGE_CHUNKS];
  threadgroup float levels[LEVELS];

  const uint2 origin = tile_of(group, params) * uint2(TILE_N, TILE_M);
  if (origin.y >= params.m) {
    return;
  }
  const BatchPosition batch(params, group.z);
  const uint thread_index = 32 * simdgroup_index + lane;

  const Weight weight = {WEIGHT_OPERANDS(0)};
  stage_levels(weight, levels, thread_index);
  TileLoader<TileA> loader_a(a + batch.offset(params.a), params.a.row, params.a.column, origin.y,
                             params.m, stage_a, thread_index);
  PackedLoader<TileB, THREADS> loader_b(weight, levels, batch, origin.x, stage_b, thread_index);
  Core core(corner_of(simdgroup_index));

  core.multiply<PREFETCH>(loader_a, loader_b, batch.depth());
  core.finish(GemmEpilogue(EPILOGUE_OPERANDS, layout_of(batch)), origin, uint2(params.n, params.m),
              lane);
}
