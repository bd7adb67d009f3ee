// A run is a few neighbouring elements that one aligned load or store carries, in up to 16 bytes.
#pragma once

#include "gemm/chunk.h"

template <int BYTES>
struct BitsOf;

template <>
struct BitsOf<2> {
  using type = ushort;

  static METAL_FUNC uint4 widened(ushort bits) {
    return uint4(uint(bits), 0, 0, 0);
  }
};

template <>
struct BitsOf<4> {
  using type = uint;

  static METAL_FUNC uint4 widened(uint bits) {
    return uint4(bits, 0, 0, 0);
  }
};

template <>
struct BitsOf<8> {
  using type = uint2;

  static METAL_FUNC uint4 widened(uint2 bits) {
    return uint4(bits.x, bits.y, 0, 0);
  }
};

template <>
struct BitsOf<16> {
  using type = uint4;

  static METAL_FUNC uint4 widened(uint4 bits) {
    return bits;
  }
};

template <typename T, int LENGTH>
struct Run {
  using Bits = typename BitsOf<LENGTH * sizeof(T)>::type;

  T at[LENGTH];

  METAL_FUNC void read(device const T* first) thread {
    unpack(*reinterpret_cast<device const Bits*>(first));
  }

  METAL_FUNC void read_staged(threadgroup const T* first) thread {
    unpack(*reinterpret_cast<threadgroup const Bits*>(first));
  }

 private:
  METAL_FUNC void unpack(Bits bits) thread {
    const uint4 chunk = BitsOf<LENGTH * sizeof(T)>::widened(bits);
    UNROLL
    for (int i = 0; i < LENGTH; ++i) {
      at[i] = ChunkOf<T, true>::element(chunk, i);
    }
  }
};

// The longest run, of at most LIMIT, that divides COUNT. LIMIT is a power of two.
template <int COUNT, int LIMIT>
struct LongestRun {
  CONSTANT int LENGTH = (COUNT & -COUNT) < LIMIT ? (COUNT & -COUNT) : LIMIT;
};
