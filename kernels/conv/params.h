// A window slides over the source image. Laid side by side, the windows make a matrix with a row
// for each pixel of the output, and a column for each tap and channel. We never store it.
//
//   forward:      out(pixel, filter) = windows * weight
//   transposed:   the same, once for each phase (below), with the weight's channels as the filters
//   weight grad:  out(tap, filter)   = windows^T * grad
//
// With a stride of s, the outputs of a transposed convolution fall into s phases along each axis.
// Each meets only some of the taps, and so is a smaller convolution with a stride of 1.
//
// A position or a step that is negative wraps around. So one comparison finds the padding on both
// sides, and an offset comes right once it is summed in 32 bits.
#pragma once

#include "divisor.h"

CONSTANT int MAX_PHASES = 8;  // along each axis, in one launch

struct Phase {
  Divisor outputs;
  Divisor taps;
  uint first_source;  // under the first output's first tap
  uint first_tap;
  uint first_output;
};

// Says how the window moves along one axis.
struct Sweep {
  uint source_size;
  uint stride;
  uint dilation;
  uint tap_step;  // in the weight
  Divisor phase_count;
  Phase phases[MAX_PHASES];
};

// Strides in elements. "channel" is the axis that is summed, and "outer" an image or a filter.
struct OperandStrides {
  uint group;
  uint channel;
  uint x;
  uint y;
  uint outer;
};

// A row of the output has three digits: those of a pixel, or of a tap.
struct OutputStrides {
  uint group;
  uint column;
  uint inner;
  uint middle;
  uint outer;
  uint phase_x;
  uint phase_y;
};

struct ConvParams {
  uint images;
  Divisor channels;  // of the source, in a group
  uint columns;      // of the output, in a group
  Sweep across;
  Sweep down;
  OperandStrides source;
  OperandStrides other;
  OutputStrides out;  // each slice's sums are laid out like it

  // These divide the work. Each kernel says what its blocks and its slices are.
  Divisor blocks_across;
  Divisor blocks_down;
  Divisor channel_blocks;
  uint slices;
  uint slice_depth;
  uint slice_stride;
};
