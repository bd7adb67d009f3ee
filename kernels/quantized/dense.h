// A weight that is not packed at all, for kernels that serve both kinds.
#pragma once

#include "gemm/chunk.h"

#define WEIGHT_BUFFERS(n) device const uint4* chunks##n
#define WEIGHT_OPERANDS(n) chunks##n

CONSTANT bool HAS_OFFSETS = false;

struct Weight {
  device const uint4* chunks;
};

template <int LENGTH>
struct Decoder {
  CONSTANT int WIDTH = 16 / sizeof(ELEMENT);

  uint4 held[LENGTH / WIDTH];

  METAL_FUNC void read(Weight weight, uint index) thread {
    UNROLL
    for (int i = 0; i < LENGTH / WIDTH; ++i) {
      held[i] = (weight.chunks + index / WIDTH)[i];
    }
  }

  METAL_FUNC float code(int j, Levels) const thread {
    return float(ChunkOf<ELEMENT, true>::element(held[j / WIDTH], j % WIDTH));
  }
  METAL_FUNC float scale(int) const thread {
    return 1.0f;
  }
  METAL_FUNC float offset() const thread {
    return 0.0f;
  }
};
