// Computes G w G^T. The planes' rows run along the weight's summed channels if ALONG_K, and else
// along its filters: whichever lie closer in memory.
// Macros: KERNEL_NAME, THREADS, ELEMENT, ALONG_K, the window's.
#include "conv/window.h"
#include "conv/winograd.h"

METAL_FUNC float4 transformed(int index, float4 a, float4 b, float4 c) {
  return index == 0 ? a : (index == 3 ? c : 0.5f * (index == 1 ? a + b + c : a - b + c));
}

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* weight, device ELEMENT* planes,
                 constant WinogradParams& params, uint index [[thread_position_in_grid]]) {
  const PlanePosition at(params, index);
  if (at.row >= params.rows) {
    return;
  }
  const Window window = window_at(params.conv, uint2(0, 0));
  const uint2 sizes = uint2(params.conv.channels.value, params.conv.columns);
  const uint2 strides = uint2(params.conv.other.channel, params.conv.other.outer);
  constexpr int INNER = ALONG_K ? 0 : 1;
  const Vec4Reader<ELEMENT, false> reader(weight, strides[INNER], at.first_channel, sizes[INNER]);

  float4 taps[3][3];
  UNROLL
  for (int tap = 0; tap < 9; ++tap) {
    const uint offset = WeightTaps::place(window, uint3(0, tap % 3, tap / 3)).z;
    taps[tap / 3][tap % 3] =
        reader.at(at.row * strides[1 - INNER] + offset, at.row < sizes[1 - INNER]);
  }
  UNROLL
  for (int plane = 0; plane < 16; ++plane) {
    float4 line[3];
    UNROLL
    for (int x = 0; x < 3; ++x) {
      line[x] = transformed(plane / 4, taps[0][x], taps[1][x], taps[2][x]);
    }
    write_vec4<ELEMENT>(planes + (plane * params.plane_stride + at.offset),
                        transformed(plane % 4, line[0], line[1], line[2]));
  }
}
