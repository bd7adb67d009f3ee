// Multiplies x by uint8 codes, with a thread for each output. It also stores the decoded weights,
// and counts the call at a run-time position.
// Macros: KERNEL_NAME and the epilogue's.
#include "gemm/output.h"

struct ToyParams {
  uint position;
  GemmParams gemm;
};

KERNEL(128)
void KERNEL_NAME(device const float* x, device const uchar* codes, device float* weights,
                 device float* counts, EPILOGUE_BUFFERS, constant ToyParams& toy,
                 uint index [[thread_position_in_grid]]) {
  constant GemmParams& params = toy.gemm;
  const uint row = index / params.n;
  const uint column = index - row * params.n;
  if (row >= params.m) {
    return;
  }
  float sum = 0.0f;
  for (uint k = 0; k < params.k; ++k) {
    const float weight = float(codes[k * params.n + column]) / 256.0f;
    sum += x[row * params.a.row + k * params.a.column] * weight;
    if (row == 0) {
      weights[k * params.n + column] = weight;
    }
  }
  if (index == 0) {
    counts[toy.position] += 1.0f;
  }
  GemmEpilogue(EPILOGUE_OPERANDS, layout_of(BatchPosition(params, 0))).finish(sum, row, column);
}
