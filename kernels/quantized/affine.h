// MLX's affine format: weight = scale * code + offset, with one pair for each group.
#pragma once

#include "quantized/codes.h"

#define WEIGHT_BUFFERS(n) \
  device const uint *packed##n, device const SCALE *scales##n, device const SCALE *offsets##n
#define WEIGHT_OPERANDS(n) packed##n, scales##n, offsets##n

CONSTANT bool HAS_OFFSETS = true;

struct Weight {
  device const uint* packed;
  device const SCALE* scales;
  device const SCALE* offsets;
};

template <int LENGTH>
struct Decoder {
  Codes<LENGTH> codes;
  SCALE group_scale;
  SCALE group_offset;

  METAL_FUNC void read(Weight weight, uint index) thread {
    codes.read(weight.packed, index);
    group_scale = weight.scales[index / GROUP_SIZE];
    group_offset = weight.offsets[index / GROUP_SIZE];
  }

  METAL_FUNC float code(int j, Levels) const thread {
    return codes.at(j);
  }
  METAL_FUNC float scale(int) const thread {
    return float(group_scale);
  }
  METAL_FUNC float offset() const thread {
    return float(group_offset);
  }
};
