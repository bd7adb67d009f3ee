// GGUF's Q6_K: weight = block's factor * group's integer scale * (code - 32).
// A block has 32 words of low nibbles, and then 16 with the high bits of 16 codes each. There,
// nibble j holds two bits of code j, and then two of code j + 8.
#pragma once

#include "quantized/codes.h"

#define WEIGHT_BUFFERS(n) \
  device const uint *packed##n, device const int8_t *scales##n, device const half *block_scales##n
#define WEIGHT_OPERANDS(n) packed##n, scales##n, block_scales##n

CONSTANT bool HAS_OFFSETS = false;
CONSTANT int BLOCK_SIZE = 256;

struct Weight {
  device const uint* packed;
  device const int8_t* scales;
  device const half* block_scales;
};

template <int LENGTH>
struct Decoder {
  CONSTANT int GROUPS = (LENGTH + GROUP_SIZE - 1) / GROUP_SIZE;

  Words<LENGTH / 8> low;
  Words<GROUPS> high;
  Fields fields;
  uint first_high_bit;
  int8_t group_scales[GROUPS];
  half factor;

  METAL_FUNC void read(Weight weight, uint index) thread {
    device const uint* block = weight.packed + index / BLOCK_SIZE * 48;
    low.read(block + index % BLOCK_SIZE / 8);
    high.read(block + 32 + index % BLOCK_SIZE / 16);
    fields.prepare(index);
    first_high_bit = LENGTH == 8 ? index % 16 / 4 : 0;
    UNROLL
    for (int i = 0; i < GROUPS; ++i) {
      group_scales[i] = (weight.scales + index / GROUP_SIZE)[i];
    }
    factor = weight.block_scales[index / BLOCK_SIZE];
  }

  // Four codes at a time are put together, each in a byte.
  METAL_FUNC float code(int j, Levels) const thread {
    const uint pairs = high.at[j / 16] >> (first_high_bit + j % 16 / 8 * 2);
    const uint upper = (j % 2 == 0 ? pairs << 4 : pairs) & 0x30303030;
    const uint lower = low.at[j / 8] >> j % 2 * 4 & 0x0f0f0f0f;
    return fields.at<6>(lower | upper, j % 8 / 2 * 8, 32);
  }
  METAL_FUNC float scale(int j) const thread {
    return float(factor) * float(group_scales[j / GROUP_SIZE]);
  }
  METAL_FUNC float offset() const thread {
    return 0.0f;
  }
};
