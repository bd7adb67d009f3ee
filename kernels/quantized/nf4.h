// bitsandbytes' NF4: weight = scale * table[code]. A group may cross rows.
// NESTED scales are codes too, in blocks: scale = block's factor * table[16 + code] + table[272].
#pragma once

#include "quantized/codes.h"

#if NESTED
#define WEIGHT_BUFFERS(n)                                      \
  device const uint *packed##n, device const SCALE *scales##n, \
      device const float *block_scales##n, device const float *table##n
#define WEIGHT_OPERANDS(n) packed##n, scales##n, block_scales##n, table##n
#else
#define WEIGHT_BUFFERS(n) \
  device const uint *packed##n, device const SCALE *scales##n, device const float *table##n
#define WEIGHT_OPERANDS(n) packed##n, scales##n, nullptr, table##n
#endif

CONSTANT bool HAS_OFFSETS = false;
CONSTANT int GROUPS_IN_A_BLOCK = 256;

struct Weight {
  device const uint* packed;
  device const SCALE* scales;
  device const float* block_scales;
  device const float* table;
};

template <int LENGTH>
struct Decoder {
  Codes<LENGTH> codes;
  float group_scale;

  METAL_FUNC void read(Weight weight, uint index) thread {
    codes.read(weight.packed, index);
    const uint group = index / GROUP_SIZE;
#if NESTED
    const float level = weight.table[LEVELS + weight.scales[group]];
    const float centred = level * weight.block_scales[group / GROUPS_IN_A_BLOCK];
    group_scale = centred + weight.table[LEVELS + 256];
#else
    group_scale = weight.scales[group];
#endif
  }

  METAL_FUNC float code(int j, Levels levels) const thread {
    return levels[codes.words.at[j / 8] >> j % 8 * 4 & 15];
  }
  METAL_FUNC float scale(int) const thread {
    return group_scale;
  }
  METAL_FUNC float offset() const thread {
    return 0.0f;
  }
};
