// Maps indices of the matrices in params.h to offsets in memory.
// Macros: TRANSPOSED, WEIGHT_GRAD.
#pragma once

#include "conv/params.h"

// A threadgroup works on one phase of one group, and one slice of its sum.
struct Window {
  constant ConvParams* params;
  constant Phase* across;
  constant Phase* down;
  uint slice;
  uint group;
};

// The grid counts phases, and then slices, along y; and groups along z.
METAL_FUNC Window window_at(constant ConvParams& params, uint2 grid_yz) {
  const Counter phases = counter_over(params.across.phase_count, params.down.phase_count, 0);
  const uint3 digits = TRANSPOSED ? phases.digits(grid_yz.x) : uint3(0, 0, grid_yz.x);
  const Window window = {&params, &params.across.phases[digits.x], &params.down.phases[digits.y],
                         digits.z, grid_yz.y};
  return window;
}

// A place is (x, y, offset). An element's place is the sum of its row's and its column's.
METAL_FUNC uint3 place_in(constant OperandStrides& strides, uint x, uint y, uint rest) {
  return uint3(x, y, x * strides.x + y * strides.y + rest);
}

// Digits: (x, y, image).
struct Pixels {
  static METAL_FUNC Counter counter(Window window) {
    return counter_over(window.across->outputs, window.down->outputs, window.params->images);
  }

  static METAL_FUNC uint3 place(Window window, uint3 digits) {
    constant ConvParams& params = *window.params;
    const uint x = window.across->first_source + digits.x * params.across.stride;
    const uint y = window.down->first_source + digits.y * params.down.stride;
    return place_in(params.source, x, y, digits.z * params.source.outer);
  }
};

// Digits: (channel, x, y).
struct Taps {
  static METAL_FUNC Counter counter(Window window) {
    return counter_over(window.params->channels, window.across->taps, window.down->taps.value);
  }

  static METAL_FUNC uint3 place(Window window, uint3 digits) {
    constant ConvParams& params = *window.params;
    return place_in(params.source, digits.y * params.across.dilation,
                    digits.z * params.down.dilation, digits.x * params.source.channel);
  }
};

// Locates the same taps in the weight.
struct WeightTaps {
  static METAL_FUNC Counter counter(Window window) {
    return Taps::counter(window);
  }

  static METAL_FUNC uint3 place(Window window, uint3 digits) {
    constant ConvParams& params = *window.params;
    const uint x = window.across->first_tap + digits.y * params.across.tap_step;
    const uint y = window.down->first_tap + digits.z * params.down.tap_step;
    return place_in(params.other, x, y, digits.x * params.other.channel);
  }
};

#if WEIGHT_GRAD
using Rows = Taps;
using Depth = Pixels;
#else
using Rows = Pixels;
using Depth = Taps;
#endif
