// Sums some axes away, in float and in a fixed order. The gradient of a broadcast.
// A threadgroup takes OUTPUTS neighbouring outputs and one slice of the terms, and shares the slice
// among LANES threads for each output. out is dense: (slices, outputs).
// Macros: KERNEL_NAME, ELEMENT, RESULT, OUTPUTS, LANES.
#include "strided.h"

struct SumParams {
  uint outputs;
  uint terms;
  uint terms_per_slice;
  Axes kept;
  Axes summed;
};

CONSTANT int THREADS = OUTPUTS * LANES;

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* source, device RESULT* out, constant SumParams& params,
                 uint2 group [[threadgroup_position_in_grid]],
                 uint thread_index [[thread_index_in_threadgroup]]) {
  threadgroup float partial_sums[LANES][OUTPUTS];
  const uint column = thread_index % OUTPUTS;
  const uint lane = thread_index / OUTPUTS;
  const uint output = group.x * OUTPUTS + column;
  const uint first_term = group.y * params.terms_per_slice;
  const uint end_term = min(first_term + params.terms_per_slice, params.terms);

  float sum = 0.0f;
  if (output < params.outputs) {
    source += offset_of(output, params.kept);
    for (uint term = first_term + lane; term < end_term; term += LANES) {
      sum += float(source[offset_of(term, params.summed)]);
    }
  }
  partial_sums[lane][column] = sum;
  threadgroup_barrier(mem_flags::mem_threadgroup);

  if (lane == 0 && output < params.outputs) {
    for (uint other = 1; other < LANES; ++other) {
      sum += partial_sums[other][column];
    }
    out[group.y * params.outputs + output] = RESULT(sum);
  }
}
