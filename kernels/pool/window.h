// What pooling's two kernels share. A thread makes WIDTH neighbouring channels of one pixel.
// Macros: ELEMENT; IS_MAX, or else it averages; CHANNELS_LAST, which is the result's layout; and
// WIDTH, which is 4 only if every tensor's channels are adjacent and aligned.
#pragma once

#include "divisor.h"

CONSTANT int THREADS = 128;

struct Axis {
  uint size;  // of the input
  uint pooled;
  uint window;
  uint padding;
  Divisor stride;
  Divisor dilation;
};

struct ImageStrides {
  uint image;
  uint channel;
  uint row;
  uint column;
};

struct PoolParams {
  uint threads;
  uint counts_padding;  // in an average
  uint divisor_bits;    // a float, which overrides the count unless it is 0
  Divisor channels;     // over WIDTH. These three are the result's
  Divisor rows;
  Divisor columns;
  Axis down;
  Axis across;
  ImageStrides source;
  ImageStrides taps;  // which name the winner of each window, row by row
};

struct Pixel {
  uint image;
  uint channel;
  uint row;
  uint column;

  METAL_FUNC uint offset(constant ImageStrides& strides, uint y, uint x) const thread {
    return image * strides.image + channel * strides.channel + y * strides.row + x * strides.column;
  }
};

// Threads follow the result's memory.
METAL_FUNC Pixel pixel_of(uint index, constant PoolParams& params) {
  const uint2 inner_channel = CHANNELS_LAST ? split(index, params.channels) : uint2(0, index);
  const uint2 column = split(inner_channel.y, params.columns);
  const uint2 row = split(column.y, params.rows);
  const uint2 channel =
      CHANNELS_LAST ? uint2(inner_channel.x, row.y) : split(row.y, params.channels);
  const Pixel pixel = {channel.y, channel.x * WIDTH, row.x, column.x};
  return pixel;
}

template <typename T>
METAL_FUNC vec<T, 4> load(device const T* source) {
  if (WIDTH == 4) {
    return *reinterpret_cast<device const vec<T, 4>*>(source);
  }
  return vec<T, 4>(T(*source));
}

template <typename T>
METAL_FUNC void store(vec<T, 4> values, device T* target) {
  if (WIDTH == 4) {
    *reinterpret_cast<device vec<T, 4>*>(target) = values;
  } else {
    *target = values.x;
  }
}

METAL_FUNC int start_of(uint window, constant Axis& axis) {
  return int(window * axis.stride.value) - int(axis.padding);
}

// Under ceil_mode, a window may hang over the padding too. That part never counts.
METAL_FUNC int count_along(uint window, constant Axis& axis, bool counts_padding) {
  const int margin = counts_padding ? int(axis.padding) : 0;
  const int start = start_of(window, axis);
  return min(start + int(axis.window), int(axis.size) + margin) - max(start, -margin);
}

METAL_FUNC float divisor_of(uint row, uint column, constant PoolParams& params) {
  if (params.divisor_bits != 0) {
    return as_type<float>(params.divisor_bits);
  }
  return float(count_along(row, params.down, params.counts_padding != 0) *
               count_along(column, params.across, params.counts_padding != 0));
}
