// The ceiling: simdgroup_multiply_accumulate and nothing else.
// Macros: ELEMENT, and SIDE: a simdgroup keeps SIDE x SIDE sums going.
#include <metal_stdlib>

using namespace metal;

kernel void ceiling(device const ELEMENT* values, device float* out, constant uint& rounds,
                    uint index [[thread_position_in_grid]]) {
  simdgroup_matrix<ELEMENT, 8, 8> left[SIDE];
  simdgroup_matrix<ELEMENT, 8, 8> right[SIDE];
  simdgroup_float8x8 sums[SIDE * SIDE];
#pragma unroll
  for (int i = 0; i < SIDE; ++i) {
    simdgroup_load(left[i], values + 128 * i);
    simdgroup_load(right[i], values + 128 * i + 64);
  }
#pragma unroll
  for (int i = 0; i < SIDE * SIDE; ++i) {
    sums[i] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  }

  for (uint round = 0; round < rounds; ++round) {
#pragma unroll
    for (int i = 0; i < SIDE * SIDE; ++i) {
      simdgroup_multiply_accumulate(sums[i], left[i / SIDE], right[i % SIDE], sums[i]);
    }
  }

  float total = 0.0f;
#pragma unroll
  for (int i = 0; i < SIDE * SIDE; ++i) {
    total += sums[i].thread_elements()[0] + sums[i].thread_elements()[1];
  }
  out[index] = total;
}
