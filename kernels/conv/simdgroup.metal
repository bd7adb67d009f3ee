// Implicit GEMM on simdgroup matrices.
// Macros: KERNEL_NAME, PREFETCH, the tiling's, the window's and the epilogue's.
#include "conv/implicit.h"
#include "gemm/simdgroup_tiling.h"

using Product = ImplicitGemm<TileA, TileB>;

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* source, device const ELEMENT* other, EPILOGUE_BUFFERS,
                 constant ConvParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup TileA::Chunk stage_a[TileA::STAGE_CHUNKS];
  threadgroup TileB::Chunk stage_b[TileB::STAGE_CHUNKS];

  const Product product(params, group);
  if (product.is_idle()) {
    return;
  }
  const uint thread_index = 32 * simdgroup_index + lane;
  Product::LoaderA loader_a = product.loader_a(source, stage_a, thread_index);
  Product::LoaderB loader_b = product.loader_b(other, stage_b, thread_index);
  Core core(corner_of(simdgroup_index));

  core.multiply<PREFETCH>(loader_a, loader_b, product.depth);
  const ConvEpilogue epilogue(EPILOGUE_OPERANDS, layout_of(product.window));
  core.finish(epilogue, product.origin, product.size, lane);
}
