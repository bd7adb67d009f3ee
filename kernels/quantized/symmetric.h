// GGUF's Q4_0 and Q8_0: weight = scale * (code - the middle code).
#pragma once

#include "quantized/codes.h"

#define WEIGHT_BUFFERS(n) device const uint *packed##n, device const half *scales##n
#define WEIGHT_OPERANDS(n) packed##n, scales##n

CONSTANT bool HAS_OFFSETS = false;

struct Weight {
  device const uint* packed;
  device const half* scales;
};

template <int LENGTH>
struct Decoder {
  Codes<LENGTH> codes;
  half group_scale;

  METAL_FUNC void read(Weight weight, uint index) thread {
    codes.read(weight.packed, index);
    group_scale = weight.scales[index / GROUP_SIZE];
  }

  METAL_FUNC float code(int j, Levels) const thread {
    return codes.at(j, 1 << (BITS - 1));
  }
  METAL_FUNC float scale(int) const thread {
    return float(group_scale);
  }
  METAL_FUNC float offset() const thread {
    return 0.0f;
  }
};
