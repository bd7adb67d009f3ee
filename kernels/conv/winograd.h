// Winograd's F(2x2, 3x3) turns a 3 x 3 convolution into 16 GEMMs, with 4/9 of the multiplies. Three
// kernels transform the weight, the source and the sums; each has 16 planes on the GEMMs' side.
// A block is 2 x 2 outputs, and a row of a plane. Rows are padded with zeros to whole vectors.
#pragma once

#include "conv/params.h"
#include "conv/vec4.h"

// A transformed pixel is a sum of four. This keeps it within the range of its type.
CONSTANT float HEADROOM = 4.0f;

struct WinogradParams {
  ConvParams conv;
  Divisor vec4s;  // in a row
  uint first_row;
  uint rows;
  uint plane_stride;
};

// Each thread takes one vec4 of one row.
struct PlanePosition {
  uint row;
  uint first_channel;
  uint offset;

  METAL_FUNC PlanePosition(constant WinogradParams& params, uint index) thread {
    const uint2 at = split(index, params.vec4s);
    row = at.y;
    first_channel = 4 * at.x;
    offset = 4 * index;
  }

  METAL_FUNC uint3 first_pixel(constant WinogradParams& params) const thread {
    const Counter blocks = counter_over(params.conv.blocks_across, params.conv.blocks_down, 0);
    return blocks.digits(params.first_row + row) * uint3(2, 2, 1);
  }
};
