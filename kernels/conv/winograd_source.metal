// Computes B^T d B / HEADROOM, for the 4 x 4 pixels d under each block.
// Macros: KERNEL_NAME, THREADS, ELEMENT, A_VECTORIZED, the window's.
#include "conv/window.h"
#include "conv/winograd.h"

METAL_FUNC float4 transformed(int index, float4 a, float4 b, float4 c, float4 d) {
  return index == 0 ? a - c : (index == 1 ? b + c : (index == 2 ? c - b : b - d));
}

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* source, device ELEMENT* planes,
                 constant WinogradParams& params, uint index [[thread_position_in_grid]]) {
  const PlanePosition at(params, index);
  if (at.row >= params.rows) {
    return;
  }
  constant ConvParams& conv = params.conv;
  const uint3 corner = Pixels::place(window_at(conv, uint2(0, 0)), at.first_pixel(params));
  const Vec4Reader<ELEMENT, A_VECTORIZED> reader(source, conv.source.channel, at.first_channel,
                                                 conv.channels.value);
  float4 pixels[4][4];
  UNROLL
  for (int pixel = 0; pixel < 16; ++pixel) {
    const uint3 place = corner + place_in(conv.source, pixel % 4, pixel / 4, 0);
    const bool is_inside = place.x < conv.across.source_size && place.y < conv.down.source_size;
    pixels[pixel / 4][pixel % 4] = reader.at(place.z, is_inside) * (1.0f / HEADROOM);
  }
  UNROLL
  for (int plane = 0; plane < 16; ++plane) {
    float4 line[4];
    UNROLL
    for (int x = 0; x < 4; ++x) {
      line[x] = transformed(plane / 4, pixels[0][x], pixels[1][x], pixels[2][x], pixels[3][x]);
    }
    write_vec4<ELEMENT>(planes + (plane * params.plane_stride + at.offset),
                        transformed(plane % 4, line[0], line[1], line[2], line[3]));
  }
}
