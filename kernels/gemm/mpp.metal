// Tiled GEMM on MPP, in Metal 4.0. A threadgroup of SIMDGROUPS computes one TILE_M x TILE_N tile.
// ALIGNED promises that no tile hangs over an edge. k is at least 1.
// Macros: those, KERNEL_NAME, A_ and B_K_CONTIGUOUS, and the epilogue's.
#include "gemm/mpp_core.h"
#include "gemm/output.h"

using PanelA = Panel<ELEMENT, TILE_M, A_K_CONTIGUOUS>;
using PanelB = Panel<ELEMENT, TILE_N, B_K_CONTIGUOUS>;
using Core = MppCore<ELEMENT, TILE_M, TILE_N, SIMDGROUPS, !A_K_CONTIGUOUS, B_K_CONTIGUOUS>;

CONSTANT int THREADS = 32 * SIMDGROUPS;

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* a, device const ELEMENT* b, EPILOGUE_BUFFERS,
                 constant GemmParams& params, uint3 group [[threadgroup_position_in_grid]]) {
  const uint2 size = uint2(params.n, params.m);
  const uint2 origin = tile_of(group, params) * uint2(TILE_N, TILE_M);
  if (origin.y >= params.m) {
    return;
  }
  const BatchPosition batch(params, group.z);
  const GemmEpilogue epilogue(EPILOGUE_OPERANDS, layout_of(batch));
  auto left = PanelA::at(a + batch.offset(params.a), params.a.row, params.a.column, origin.y,
                         params.m, batch.depth());
  auto right = PanelB::at(b + batch.offset(params.b), params.b.column, params.b.row, origin.x,
                          params.n, batch.depth());

#if !ALIGNED
  if (origin.x + TILE_N > size.x || origin.y + TILE_M > size.y) {
    Core::run<true>(left, right, epilogue, origin, size);
    return;
  }
#endif
  auto whole_left = PanelA::unchecked(left);
  auto whole_right = PanelB::unchecked(right);
  Core::run<false>(whole_left, whole_right, epilogue, origin, size);
}
