// Packs a weight of any strides in the affine format, with MLX's choice of scales and offsets.
// A thread takes 8 weights, and neighbouring lanes share a group. A group that is not finite gets
// a scale of NaN.
// Macros: KERNEL_NAME, THREADS, ELEMENT, BITS, GROUP_SIZE.
#include "divisor.h"
#include "strided.h"

CONSTANT int RUN = 8;
CONSTANT int LANES_IN_A_GROUP = GROUP_SIZE / RUN;
CONSTANT int CODES_IN_A_WORD = 32 / BITS;
CONSTANT float LARGEST_CODE = float((1 << BITS) - 1);
CONSTANT float LEAST_STEP = 1e-7f;

struct QuantizeParams {
  uint runs;
  uint column_stride;
  Divisor runs_in_a_row;
  Axes rows;
};

// Returns (scale, offset). Code 0 stands for the extreme of larger magnitude, and the step is
// stretched so that another code stands for exactly zero.
METAL_FUNC float2 statistics_of(float lowest, float highest) {
  const bool starts_low = abs(lowest) > abs(highest);
  const float edge = starts_low ? lowest : highest;
  const float size = max(precise::divide(highest - lowest, LARGEST_CODE), LEAST_STEP);
  const float step = starts_low ? size : -size;
  const float steps = rint(precise::divide(edge, step));
  if (!(highest - lowest <= FLT_MAX)) {
    return float2(NAN);
  }
  return steps == 0.0f ? float2(step, 0.0f) : float2(precise::divide(edge, steps), edge);
}

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* weight, device uint* packed, device ELEMENT* scales,
                 device ELEMENT* offsets, constant QuantizeParams& params,
                 uint index [[thread_position_in_grid]]) {
  // Lanes past the end stay for the shuffles.
  const uint2 run_and_row = split(min(index, params.runs - 1), params.runs_in_a_row);
  weight += offset_of(run_and_row.y, params.rows) + run_and_row.x * RUN * params.column_stride;

  float values[RUN];
  float lowest = INFINITY;
  float highest = -INFINITY;
  UNROLL
  for (int j = 0; j < RUN; ++j) {
    values[j] = float(weight[j * params.column_stride]);
    lowest = min(lowest, values[j]);
    highest = max(highest, abs(values[j]) <= FLT_MAX ? values[j] : INFINITY);  // max drops a NaN
  }
  UNROLL
  for (int distance = 1; distance < LANES_IN_A_GROUP; distance *= 2) {
    lowest = min(lowest, simd_shuffle_xor(lowest, ushort(distance)));
    highest = max(highest, simd_shuffle_xor(highest, ushort(distance)));
  }
  if (index >= params.runs) {
    return;
  }

  const float2 statistics = statistics_of(lowest, highest);
  if (index % LANES_IN_A_GROUP == 0) {
    scales[index / LANES_IN_A_GROUP] = ELEMENT(statistics.x);
    offsets[index / LANES_IN_A_GROUP] = ELEMENT(statistics.y);
  }
  UNROLL
  for (int first = 0; first < RUN; first += CODES_IN_A_WORD) {
    uint word = 0;
    UNROLL
    for (int j = 0; j < CODES_IN_A_WORD; ++j) {
      const float code = rint(precise::divide(values[first + j] - statistics.y, statistics.x));
      word |= uint(min(max(code, 0.0f), LARGEST_CODE)) << j * BITS;
    }
    packed[(index * RUN + first) / CODES_IN_A_WORD] = word;
  }
}
