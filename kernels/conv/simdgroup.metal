// Implicit GEMM on simdgroup matrices.
// Macros: KERNEL_NAME, PREFETCH, the tiling's, the window's and the epilogue's.
#include "conv/implicit.h"
#include "gemm/simdgroup_tiling.h"

using Gemm = ImplicitGemm<TileA, TileB>;

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* source, device const ELEMENT* other, EPILOGUE_BUFFERS,
                 constant ConvParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup TileA::Chunk stage_a[TileA::STAGE_CHUNKS];
  threadgroup TileB::Chunk stage_b[TileB::STAGE_CHUNKS];

  const Gemm gemm(params, group);
  if (gemm.is_idle()) {
    return;
  }
  const uint thread_index = 32 * simdgroup_index + lane;
  Gemm::LoaderA loader_a = gemm.loader_a(source, stage_a, thread_index);
  Gemm::LoaderB loader_b = gemm.loader_b(other, stage_b, thread_index);
  Core core(corner_of(simdgroup_index));

  core.multiply<PREFETCH>(loader_a, loader_b, gemm.depth);
  const ConvEpilogue epilogue(EPILOGUE_OPERANDS, layout_of(gemm.window));
  core.finish(epilogue, gemm.origin, gemm.size, lane);
}
