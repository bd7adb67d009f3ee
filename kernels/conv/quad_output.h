// The epilogue, for four neighbouring channels of a pixel.
// Macros: OUT_IN_QUADS, which promises that the output's quads are whole, adjacent and aligned.
#pragma once

#include "conv/output.h"
#include "conv/quads.h"

METAL_FUNC void finish_quad(thread const ConvEpilogue& epilogue, float4 sums, uint3 pixel,
                            uint channel) {
  if (!OUT_IN_QUADS) {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      if (channel + i < epilogue.layout.size().x) {
        epilogue.finish(sums[i], pixel, channel + i);
      }
    }
    return;
  }
  const float4 values = float4(epilogue.add_to_pair(sums.xy, pixel, channel),
                               epilogue.add_to_pair(sums.zw, pixel, channel + 2));
  const uint offset = epilogue.layout.in_out(pixel, channel);
  if (KEEPS_PREACTIVATION) {
    write_quad<RESULT>(epilogue.preactivation + offset, values);
  }
  write_quad<RESULT>(epilogue.out + offset,
                     float4(ACTIVATION::apply(values.x), ACTIVATION::apply(values.y),
                            ACTIVATION::apply(values.z), ACTIVATION::apply(values.w)));
}
