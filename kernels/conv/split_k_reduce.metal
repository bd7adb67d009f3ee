// Adds up split-K's partial sums in a fixed order, and then runs the epilogue.
// A block is one element.
// Macros: KERNEL_NAME, THREADS, the window's and the epilogue's.
#include "conv/output.h"

KERNEL(THREADS)
void KERNEL_NAME(device const float* slices, EPILOGUE_BUFFERS, constant ConvParams& params,
                 uint3 position [[thread_position_in_grid]]) {
  const ConvLayout layout = layout_of(window_at(params, position.yz));
  const uint2 at = split(position.x, params.blocks_across);
  if (at.y >= layout.size().y) {
    return;
  }
  slices += layout.out_start() + layout.in_out(at.y, at.x);
  float total = 0.0f;
  for (uint slice = 0; slice < params.slices; ++slice) {
    total += slices[slice * params.slice_stride];
  }
  ConvEpilogue(EPILOGUE_OPERANDS, layout).finish(total, at.y, at.x);
}
