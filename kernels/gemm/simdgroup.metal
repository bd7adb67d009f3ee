// Tiled GEMM on simdgroup matrices. A threadgroup computes one TILE_M x TILE_N tile of the output,
// shared among SIMDGROUPS_M x SIMDGROUPS_N simdgroups, and walks k in steps of TILE_K.
// Macros: those, KERNEL_NAME, PREFETCH, A_ and B_K_CONTIGUOUS, A_ and B_VECTORIZED, the epilogue's.
#include "gemm/epilogue.h"
#include "gemm/simdgroup_core.h"
#include "gemm/tile_loader.h"

CONSTANT int THREADS = 32 * SIMDGROUPS_M * SIMDGROUPS_N;
CONSTANT int SHARE_M = TILE_M / SIMDGROUPS_M;
CONSTANT int SHARE_N = TILE_N / SIMDGROUPS_N;

// An operand that must be transposed on its way into a matrix takes MLX's padding of 16 bytes, and
// the other PyTorch's of 8 elements. For 16-bit types the two are the same.
CONSTANT int PADDING_A = A_K_CONTIGUOUS ? 8 : 16 / sizeof(ELEMENT);
CONSTANT int PADDING_B = B_K_CONTIGUOUS ? 16 / sizeof(ELEMENT) : 8;

using LoaderA =
    TileLoader<ELEMENT, TILE_M, TILE_K, PADDING_A, THREADS, A_K_CONTIGUOUS, A_VECTORIZED>;
using LoaderB =
    TileLoader<ELEMENT, TILE_N, TILE_K, PADDING_B, THREADS, B_K_CONTIGUOUS, B_VECTORIZED>;
using Core = SimdgroupCore<ELEMENT, SHARE_M, SHARE_N, TILE_K>;

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* a, device const ELEMENT* b, EPILOGUE_BUFFERS,
                 uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup LoaderA::Chunk stage_a[LoaderA::STAGE_CHUNKS];
  threadgroup LoaderB::Chunk stage_b[LoaderB::STAGE_CHUNKS];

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
  Core core(
      uint2(simdgroup_index % SIMDGROUPS_N * SHARE_N, simdgroup_index / SIMDGROUPS_N * SHARE_M));

  core.multiply<PREFETCH>(loader_a, loader_b, batch.depth());
  core.finish(Epilogue(EPILOGUE_OPERANDS, batch), origin, uint2(params.n, params.m), lane);
}
