// Moves WIDTH neighbours between device memory and registers, in as few accesses as it can.
#pragma once

#include "common.h"

template <typename T, int WIDTH, bool IS_ONE_CHUNK = (WIDTH == 8 && sizeof(T) == 2)>
struct Piece {
  CONSTANT int VEC4S = (WIDTH + 3) / 4;

  vec<T, 4> vec4s[VEC4S];

  METAL_FUNC void read(device const T* source) thread {
    UNROLL
    for (int i = 0; i < VEC4S; ++i) {
      if (WIDTH > 1) {
        vec4s[i] = reinterpret_cast<device const vec<T, 4>*>(source)[i];
      } else {
        vec4s[i].x = *source;
      }
    }
  }

  METAL_FUNC void write(device T* target) const thread {
    UNROLL
    for (int i = 0; i < VEC4S; ++i) {
      if (WIDTH > 1) {
        reinterpret_cast<device vec<T, 4>*>(target)[i] = vec4s[i];
      } else {
        *target = vec4s[i].x;
      }
    }
  }
};

// Metal has no vector of eight, so 16-bit elements travel as a uint4.
template <typename T>
struct Piece<T, 8, true> {
  vec<T, 4> vec4s[2];

  METAL_FUNC void read(device const T* source) thread {
    const uint4 chunk = *reinterpret_cast<device const uint4*>(source);
    vec4s[0] = as_type<vec<T, 4>>(uint2(chunk.x, chunk.y));
    vec4s[1] = as_type<vec<T, 4>>(uint2(chunk.z, chunk.w));
  }

  METAL_FUNC void write(device T* target) const thread {
    *reinterpret_cast<device uint4*>(target) =
        uint4(as_type<uint2>(vec4s[0]), as_type<uint2>(vec4s[1]));
  }
};
