// Implicit GEMM on MPP, in Metal 4.0. MPP cannot gather, so it multiplies staged tiles.
// Macros: KERNEL_NAME, SIMDGROUPS, TILE_M, _N and _K, A_ and B_K_CONTIGUOUS, A_ and B_VECTORIZED,
// the window's and the epilogue's.
#include "conv/implicit.h"
#include "gemm/mpp_core.h"

CONSTANT int THREADS = 32 * SIMDGROUPS;

using TileA = StagedTile<ELEMENT, TILE_M, TILE_K, 0, THREADS, A_K_CONTIGUOUS, A_VECTORIZED>;
using TileB = StagedTile<ELEMENT, TILE_N, TILE_K, 0, THREADS, B_K_CONTIGUOUS, B_VECTORIZED>;
using Gemm = ImplicitGemm<TileA, TileB>;
using Core = MppCore<ELEMENT, TILE_M, TILE_N, SIMDGROUPS, !A_K_CONTIGUOUS, B_K_CONTIGUOUS>;

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* source, device const ELEMENT* other, EPILOGUE_BUFFERS,
                 constant ConvParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint thread_index [[thread_index_in_threadgroup]]) {
  threadgroup TileA::Chunk stage_a[TileA::STAGE_CHUNKS];
  threadgroup TileB::Chunk stage_b[TileB::STAGE_CHUNKS];

  const Gemm gemm(params, group);
  if (gemm.is_idle()) {
    return;
  }
  Gemm::LoaderA loader_a = gemm.loader_a(source, stage_a, thread_index);
  Gemm::LoaderB loader_b = gemm.loader_b(other, stage_b, thread_index);
  const ConvEpilogue epilogue(EPILOGUE_OPERANDS, layout_of(gemm.window));
  Core::run_staged<TILE_K>(loader_a, loader_b, gemm.depth, epilogue, gemm.origin, gemm.size);
}
