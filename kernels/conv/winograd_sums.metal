// Computes A^T m A * HEADROOM, for the 16 sums m of each block, and then the epilogue.
// Macros: KERNEL_NAME, THREADS, the window's and the epilogue's.
#include "conv/vec4_output.h"
#include "conv/winograd.h"

METAL_FUNC float4 transformed(int index, float4 a, float4 b, float4 c, float4 d) {
  return index == 0 ? a + b + c : b - c - d;
}

KERNEL(THREADS)
void KERNEL_NAME(device const float* planes, EPILOGUE_BUFFERS, constant WinogradParams& params,
                 uint index [[thread_position_in_grid]]) {
  const PlanePosition at(params, index);
  if (at.row >= params.rows || at.first_channel >= params.conv.columns) {
    return;
  }
  float4 sums[4][4];
  UNROLL
  for (int plane = 0; plane < 16; ++plane) {
    const uint offset = plane * params.plane_stride + at.offset;
    sums[plane / 4][plane % 4] = *reinterpret_cast<device const float4*>(planes + offset);
  }

  const Window window = window_at(params.conv, uint2(0, 0));
  const ConvEpilogue epilogue(EPILOGUE_OPERANDS, layout_of(window));
  UNROLL
  for (int output = 0; output < 4; ++output) {
    float4 line[4];
    UNROLL
    for (int x = 0; x < 4; ++x) {
      line[x] = transformed(output / 2, sums[0][x], sums[1][x], sums[2][x], sums[3][x]);
    }
    const uint3 pixel = at.first_pixel(params) + uint3(output % 2, output / 2, 0);
    if (pixel.x < window.across->outputs.value && pixel.y < window.down->outputs.value) {
      const float4 values = transformed(output % 2, line[0], line[1], line[2], line[3]);
      finish_vec4(epilogue, values * HEADROOM, pixel, at.first_channel);
    }
  }
}
