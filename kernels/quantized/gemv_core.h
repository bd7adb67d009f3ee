// SIMDGROUPS simdgroups multiply TILE_M rows of inputs by TILE_N rows of a weight.
// A thread takes RUN inputs at a time, which must divide k. It sums their products with the bare
// codes, and applies the scale once: sum(x * weight) = scale * sum(x * code) + offset * sum(x).
// With PREFETCH, the next runs of weights load during this step's arithmetic.
// Macros: those, LANES_ACROSS, and the decoder's.
#pragma once

#include "quantized/row_reader.h"

struct GemvCore {
  CONSTANT int COLUMNS = TILE_N / LANES_ACROSS;  // of one thread
  CONSTANT int LANES_ALONG = 32 / LANES_ACROSS;
  CONSTANT int STEP = SIMDGROUPS * LANES_ALONG * RUN;
  CONSTANT int SCALED_TOGETHER = RUN < GROUP_SIZE ? RUN : GROUP_SIZE;

  using Weights = RowReader<COLUMNS, RUN>;

  float sums[TILE_M][COLUMNS];
  uint share;  // this simdgroup's index among those that divide k
  uint lane;

  METAL_FUNC GemvCore(uint simdgroup_index, uint lane_index) thread {
    share = simdgroup_index;
    lane = lane_index;
    UNROLL
    for (int i = 0; i < TILE_M * COLUMNS; ++i) {
      sums[i / COLUMNS][i % COLUMNS] = 0.0f;
    }
  }

  METAL_FUNC uint first_column() const thread {
    return lane / LANES_ALONG * COLUMNS;
  }

  // `inputs` has the interface of a PatchLoader.
  template <typename Inputs>
  METAL_FUNC void multiply(thread Inputs& inputs, thread Weights& weights, Levels levels,
                           uint depth) thread {
    uint k = (share * LANES_ALONG + lane % LANES_ALONG) * RUN;
    if (PREFETCH && k < depth) {
      weights.fetch(k);
    }
    for (; k < depth; k += STEP) {
      if (!PREFETCH) {
        weights.fetch(k);
      }
      const Weights current = weights;
      inputs.template fetch<false>(k, depth);
      if (PREFETCH && k + STEP < depth) {
        weights.fetch(k + STEP);
      }
      UNROLL
      for (int first = 0; first < RUN; first += SCALED_TOGETHER) {
        accumulate(inputs, current, levels, first);
      }
    }
  }

  // Adds up the lanes. `shared_sums` is [SIMDGROUPS][TILE_M][TILE_N].
  METAL_FUNC void publish(threadgroup float* shared_sums) const thread {
    UNROLL
    for (int i = 0; i < TILE_M * COLUMNS; ++i) {
      float sum = sums[i / COLUMNS][i % COLUMNS];
      UNROLL
      for (int distance = 1; distance < LANES_ALONG; distance *= 2) {
        sum += simd_shuffle_xor(sum, ushort(distance));
      }
      if (lane % LANES_ALONG == 0) {
        shared_sums[(share * TILE_M + i / COLUMNS) * TILE_N + first_column() + i % COLUMNS] = sum;
      }
    }
  }

 private:
  // Adds the products from the run's `first` on that share a scale.
  template <typename Inputs>
  METAL_FUNC void accumulate(thread const Inputs& inputs, thread const Weights& weights,
                             Levels levels, int first) thread {
    float with_codes[TILE_M][COLUMNS] = {};
    float alone[TILE_M] = {};
    UNROLL
    for (int j = first; j < first + SCALED_TOGETHER; ++j) {
      UNROLL
      for (int row = 0; row < TILE_M; ++row) {
        const float input = float(inputs.at(row, j));
        alone[row] += input;
        UNROLL
        for (int column = 0; column < COLUMNS; ++column) {
          const float code = weights.runs[column].code(j, levels);
          with_codes[row][column] = fma(input, code, with_codes[row][column]);
        }
      }
    }
    UNROLL
    for (int i = 0; i < TILE_M * COLUMNS; ++i) {
      thread const Decoder<RUN>& run = weights.runs[i % COLUMNS];
      thread float& sum = sums[i / COLUMNS][i % COLUMNS];
      sum = fma(run.scale(first), with_codes[i / COLUMNS][i % COLUMNS], sum);
      if (HAS_OFFSETS) {
        sum = fma(run.offset(), alone[i / COLUMNS], sum);
      }
    }
  }
};
