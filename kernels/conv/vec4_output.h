// Runs the epilogue on four neighbouring channels of a pixel.
// Macros: OUT_IN_VEC4, which promises that the output's vec4s are whole, adjacent and aligned.
#pragma once

#include "conv/output.h"
#include "conv/vec4.h"

METAL_FUNC void finish_vec4(thread const ConvEpilogue& epilogue, float4 sums, uint3 pixel,
                            uint channel) {
  if (!OUT_IN_VEC4) {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      if (channel + i < epilogue.layout.size().x) {
        epilogue.finish(sums[i], pixel, channel + i);
      }
    }
    return;
  }
  const float4 values = float4(epilogue.apply_to_pair(sums.xy, pixel, channel),
                               epilogue.apply_to_pair(sums.zw, pixel, channel + 2));
  write_vec4<RESULT>(epilogue.out + epilogue.layout.in_out(pixel, channel), values);
}
