// Describes the layout of an 8 x 8 simdgroup matrix.
#pragma once

#include "common.h"

// A lane owns the element at this (column, row), and the one in the next column. The specification
// leaves that open, but PyTorch and MLX rely on it too, and a self-test would catch a change.
METAL_FUNC uint2 owned_by(uint lane) {
  return uint2((lane & 8) / 2 + (lane & 1) * 2, (lane & 16) / 4 + (lane & 6) / 2);
}
