// Tiled GEMM on simdgroup matrices.
// Macros: KERNEL_NAME, PREFETCH, the tiling's and the epilogue's.
#include "gemm/output.h"
#include "gemm/packed_tile_loader.h"
#include "gemm/simdgroup_tiling.h"
#include "gemm/tile_loader.h"

using LoaderA = conditional_t<A_PACKED, PackedTileLoader<TileA>, TileLoader<TileA>>;
using LoaderB = conditional_t<B_PACKED, PackedTileLoader<TileB>, TileLoader<TileB>>;

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* a, device const ELEMENT* b, EPILOGUE_BUFFERS,
                 constant GemmParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup TileA::Chunk stage_a[TileA::STAGE_CHUNKS];
  threadgroup TileB::Chunk stage_b[TileB::STAGE_CHUNKS];

  const uint2 origin = tile_of(group, params) * uint2(TILE_N, TILE_M);
  if (origin.y >= params.m) {
    return;
  }
  const BatchPosition batch(params, group.z);
  const uint thread_index = 32 * simdgroup_index + lane;

  LoaderA loader_a(a + batch.offset(params.a), params.a.row, params.a.column, origin.y, params.m,
                   stage_a, thread_index);
  LoaderB loader_b(b + batch.offset(params.b), params.b.column, params.b.row, origin.x, params.n,
                   stage_b, thread_index);
  Core core(corner_of(simdgroup_index));

  core.multiply<PREFETCH>(loader_a, loader_b, batch.depth());
  core.finish(GemmEpilogue(EPILOGUE_OPERANDS, layout_of(batch)), origin, uint2(params.n, params.m),
              lane);
}
