// A product's inputs, with a norm applied as they are read. Every threadgroup needs whole rows
// anyway, so it can work out their statistics for itself.
// Macros: TILE_M, RUN, ELEMENT; NORMALIZED, CENTERED, which is LayerNorm, and ADDS_ONE, which is
// Gemma's gain; and the type GAIN.
#pragma once

#include "gemm/params.h"
#include "gemm/patch_loader.h"

template <int THREADS>
struct NormalizedRows {
  CONSTANT int SHARED_FLOATS = NORMALIZED ? 2 * TILE_M * THREADS / 32 : 1;

  using Rows = PatchLoader<ELEMENT, TILE_M, RUN, true, true>;
  using Line = PatchLoader<GAIN, 1, RUN, true, true>;

  Rows rows;
  Line gains;
  Line shifts;
  float means[TILE_M];
  float factors[TILE_M];

  METAL_FUNC NormalizedRows(device const ELEMENT* input, device const GAIN* gain,
                            device const GAIN* shift, BatchPosition batch, uint first_row) thread
      : rows(input + batch.offset(batch.params->a), batch.params->a.row, 1, first_row,
             batch.params->m),
        gains(gain, 0, 1, 0, 1),
        shifts(shift, 0, 1, 0, 1) {}

  // All of the threadgroup must call it.
  METAL_FUNC void measure(uint depth, float eps, threadgroup float* shared,
                          uint thread_index) thread {
    if (CENTERED) {
      average<false>(means, depth, shared + SHARED_FLOATS / 2, thread_index);
    }
    average<true>(factors, depth, shared, thread_index);
    UNROLL
    for (int row = 0; row < TILE_M; ++row) {
      factors[row] = precise::rsqrt(factors[row] + eps);
    }
  }

  template <bool PARTIAL>
  METAL_FUNC void fetch(uint k, uint end) thread {
    rows.template fetch<PARTIAL>(k, end);
    if (NORMALIZED) {
      gains.template fetch<PARTIAL>(k, end);
    }
    if (CENTERED) {
      shifts.template fetch<PARTIAL>(k, end);
    }
  }

  // RMSNorm's factor is left out. It can wait for the sums, and so can its measuring.
  METAL_FUNC float at(int row, int j) const thread {
    if (!NORMALIZED) {
      return float(rows.at(row, j));
    }
    const float gain = ADDS_ONE ? float(gains.at(0, j)) + 1.0f : float(gains.at(0, j));
    const float scaled = deviation(row, j) * gain;
    return CENTERED ? fma(scaled, factors[row], float(shifts.at(0, j))) : scaled;
  }

 private:
  METAL_FUNC float deviation(int row, int j) const thread {
    return CENTERED ? float(rows.at(row, j)) - means[row] : float(rows.at(row, j));
  }

  // Finds the mean of each row, or of its SQUARED deviations.
  template <bool SQUARED>
  METAL_FUNC void average(thread float* found, uint depth, threadgroup float* shared,
                          uint thread_index) thread {
    float sums[TILE_M] = {};
    for (uint k = thread_index * RUN; k < depth; k += THREADS * RUN) {
      rows.template fetch<false>(k, depth);
      UNROLL
      for (int i = 0; i < TILE_M * RUN; ++i) {
        const float term = SQUARED ? deviation(i / RUN, i % RUN) : float(rows.at(i / RUN, i % RUN));
        sums[i / RUN] += SQUARED ? term * term : term;
      }
    }
    UNROLL
    for (int row = 0; row < TILE_M; ++row) {
      const float sum = simd_sum(sums[row]);
      if (thread_index % 32 == 0) {
        shared[thread_index / 32 * TILE_M + row] = sum;
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL
    for (int row = 0; row < TILE_M; ++row) {
      float total = 0.0f;
      UNROLL
      for (int simdgroup = 0; simdgroup < THREADS / 32; ++simdgroup) {
        total += shared[simdgroup * TILE_M + row];
      }
      found[row] = total / float(depth);
    }
  }
};
