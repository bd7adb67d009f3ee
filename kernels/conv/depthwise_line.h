// Both depthwise kernels keep in registers the piece of one source line that lies under
// BLOCK_ACROSS neighbouring outputs, for four channels. The groups are the columns of one group.
// Macros: ELEMENT, BLOCK_ACROSS, TAPS_ACROSS, STRIDE_ACROSS, DILATION_ACROSS, A_VECTORIZED.
#pragma once

#include "conv/vec4.h"
#include "conv/window.h"

CONSTANT int THREADS = 128;
CONSTANT int VEC4S = 8;  // neighbouring lanes take neighbouring vec4s
CONSTANT int CHANNELS = 4 * VEC4S;

using SourceReader = Vec4Reader<ELEMENT, A_VECTORIZED>;

struct Line {
  CONSTANT int LENGTH =
      (BLOCK_ACROSS - 1) * STRIDE_ACROSS + (TAPS_ACROSS - 1) * DILATION_ACROSS + 1;

  float4 vec4s[LENGTH];

  // `corner` is the place of the block's first pixel, and `line` counts taps down from it.
  METAL_FUNC Line(thread const SourceReader& reader, constant ConvParams& params, uint3 corner,
                  uint line) thread {
    const uint3 first = corner + place_in(params.source, 0, line * params.down.dilation, 0);
    const uint width = first.y < params.down.source_size ? params.across.source_size : 0;
    UNROLL
    for (int i = 0; i < LENGTH; ++i) {
      vec4s[i] = reader.at(first.z + i * params.source.x, first.x + i < width);
    }
  }

  METAL_FUNC float4 under(int output, int tap) const thread {
    return vec4s[output * STRIDE_ACROSS + tap * DILATION_ACROSS];
  }
};
