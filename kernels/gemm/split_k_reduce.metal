// Adds up split-K's partial sums in a fixed order, and then runs the epilogue.
// The slices are operand a, where `k` counts them and `a.column` steps from one to the next.
// Macros: KERNEL_NAME, THREADS, and the epilogue's.
#include "gemm/output.h"

KERNEL(THREADS)
void KERNEL_NAME(device const float* slices, EPILOGUE_BUFFERS, constant GemmParams& params,
                 uint3 position [[thread_position_in_grid]]) {
  const uint row = position.x / params.n;
  if (row >= params.m) {
    return;
  }
  const BatchPosition batch(params, position.z);
  slices += batch.offset(params.a) + position.x;
  float total = 0.0f;
  for (uint slice = 0; slice < params.k; ++slice) {
    total += slices[slice * params.a.column];
  }
  GemmEpilogue(EPILOGUE_OPERANDS, layout_of(batch)).finish(total, row, position.x - row * params.n);
}
