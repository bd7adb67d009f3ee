// A chunk is what one load carries: 16 bytes or, where alignment forbids, one element.
#pragma once

#include "common.h"

template <typename T, bool VECTORIZED>
struct ChunkOf {
  using type = T;

  static METAL_FUNC T element(T chunk, int) {
    return chunk;
  }
};

template <typename T>
struct ChunkOf<T, true> {
  using type = uint4;

  static METAL_FUNC T element(uint4 chunk, int index) {
    return as_type<vec<T, 2>>(chunk[index / 2])[index % 2];
  }
};

template <>
struct ChunkOf<float, true> {
  using type = uint4;

  static METAL_FUNC float element(uint4 chunk, int index) {
    return as_type<float>(chunk[index]);
  }
};
