// Tells a convolution's epilogue where its operands are. They may have any strides, so an NCHW
// output costs no further launch.
#pragma once

#include "conv/window.h"

using EpilogueStrides = OutputStrides;

#include "epilogue.h"

struct ConvLayout {
  CONSTANT bool KEEPS_STARTS = false;  // they are cheap, and the main loop needs the registers

  Window window;

  METAL_FUNC uint2 size() const thread {
    return uint2(window.params->columns, Rows::counter(window).count());
  }

  METAL_FUNC uint out_start() const thread {
    return start(window.params->out) + window.slice * window.params->slice_stride;
  }

  // A row is an index, or its digits.
  template <typename Row>
  METAL_FUNC uint in_out(Row row, uint column) const thread {
    return offset(window.params->out, row, column);
  }

  METAL_FUNC uint column_stride() const thread {
    return window.params->out.column;
  }

  // Outputs are fresh and dense.
  METAL_FUNC bool pairs_are_aligned() const thread {
    return column_stride() == 1 && window.params->columns % 2 == 0;
  }

  METAL_FUNC uint3 digits_of(uint row) const thread {
    return Rows::counter(window).digits(row);
  }
  METAL_FUNC uint3 digits_of(uint3 digits) const thread {
    return digits;
  }

  METAL_FUNC uint start(constant OutputStrides& strides) const thread {
    return window.group * strides.group + window.across->first_output * strides.phase_x +
           window.down->first_output * strides.phase_y;
  }

  template <typename Row>
  METAL_FUNC uint offset(constant OutputStrides& strides, Row place, uint column) const thread {
    const uint3 row = digits_of(place);
    return row.x * strides.inner + row.y * strides.middle + row.z * strides.outer +
           column * strides.column;
  }
};

using ConvEpilogue = Epilogue<ConvLayout>;

METAL_FUNC ConvLayout layout_of(Window window) {
  const ConvLayout layout = {window};
  return layout;
}
