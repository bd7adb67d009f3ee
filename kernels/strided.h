// Computes offsets in tensors of any strides.
#pragma once

#include "common.h"

CONSTANT int MAX_AXES = 8;

// These are some axes of one tensor, innermost first.
struct Axes {
  uint count;
  uint sizes[MAX_AXES];
  uint strides[MAX_AXES];
};

// Returns the index-th element's offset. A dense tensor has one axis, and so needs no division.
METAL_FUNC uint offset_of(uint index, uint count, constant uint* sizes, constant uint* strides) {
  uint offset = 0;
  uint axis = 0;
  NO_UNROLL
  for (; axis + 1 < count; ++axis) {
    const uint outer = index / sizes[axis];
    // We avoid %, as a division followed by a modulo has been miscompiled.
    offset += (index - outer * sizes[axis]) * strides[axis];
    index = outer;
  }
  return offset + index * strides[axis];
}

METAL_FUNC uint offset_of(uint index, constant Axes& axes) {
  return offset_of(index, axes.count, axes.sizes, axes.strides);
}
