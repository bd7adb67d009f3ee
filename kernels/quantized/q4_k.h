// GGUF's Q4_K is affine. Its scales and offsets are integers, and a block has a factor for each.
#pragma once

#include "quantized/codes.h"

#define WEIGHT_BUFFERS(n)                                                                      \
  device const uint *packed##n, device const uchar *scales##n, device const uchar *offsets##n, \
      device const half2 *block_scales##n
#define WEIGHT_OPERANDS(n) packed##n, scales##n, offsets##n, block_scales##n

CONSTANT bool HAS_OFFSETS = true;
CONSTANT int BLOCK_SIZE = 256;

struct Weight {
  device const uint* packed;
  device const uchar* scales;
  device const uchar* offsets;
  device const half2* block_scales;
};

template <int LENGTH>
struct Decoder {
  Codes<LENGTH> codes;
  uchar group_scale;
  uchar group_offset;
  half2 factors;

  METAL_FUNC void read(Weight weight, uint index) thread {
    codes.read(weight.packed, index);
    group_scale = weight.scales[index / GROUP_SIZE];
    group_offset = weight.offsets[index / GROUP_SIZE];
    factors = weight.block_scales[index / BLOCK_SIZE];
  }

  METAL_FUNC float code(int j, Levels) const thread {
    return codes.at(j);
  }
  METAL_FUNC float scale(int) const thread {
    return float(factors.x) * float(group_scale);
  }
  METAL_FUNC float offset() const thread {
    return -float(factors.y) * float(group_offset);
  }
};
