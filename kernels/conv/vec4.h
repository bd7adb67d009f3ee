// These help kernels in which a thread takes four neighbouring channels.
#pragma once

#include "common.h"

// Reads four channels from `first` on. They are zero past `count`, and for a pixel in the padding.
// VECTORIZED promises that they are adjacent and aligned, and that `count` is a multiple of 4.
template <typename T, bool VECTORIZED>
struct Vec4Reader {
  device const T* source;
  uint stride;
  uint left;

  METAL_FUNC Vec4Reader(device const T* operand, uint channel_stride, uint first,
                        uint count) thread {
    source = operand + min(first, count) * channel_stride;
    stride = channel_stride;
    left = count - min(first, count);
  }

  METAL_FUNC float4 at(uint offset, bool is_there) const thread {
    vec<T, 4> stored = vec<T, 4>(T(0.0f));
    if (VECTORIZED && is_there && left > 0) {
      stored = *reinterpret_cast<device const vec<T, 4>*>(source + offset);
    }
    float4 values = float4(float(stored.x), float(stored.y), float(stored.z), float(stored.w));
    UNROLL
    for (int i = 0; i < 4; ++i) {
      if (!VECTORIZED && is_there && uint(i) < left) {
        values[i] = float(source[offset + i * stride]);
      }
    }
    return values;
  }
};

template <typename T>
METAL_FUNC void write_vec4(device T* target, float4 values) {
  *reinterpret_cast<device vec<T, 4>*>(target) =
      vec<T, 4>(T(values.x), T(values.y), T(values.z), T(values.w));
}
