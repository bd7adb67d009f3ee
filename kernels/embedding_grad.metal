// The gradient of an embedding's weight. A simdgroup owns ROWS rows of it, and 32 * ITEMS columns.
// It reads the indices once to learn which of its rows occur, and once more for each that does.
// So each sum is in the order of the indices, with no atomics and no sort.
// Macros: KERNEL_NAME, ELEMENT, INDEX.
#include "common.h"

CONSTANT int SIMDGROUPS = 4;
CONSTANT int ROWS = 32;
CONSTANT int ITEMS = 8;

struct EmbeddingGradParams {
  uint count;  // of the indices
  uint rows;
  uint columns;
  uint padding_row;  // which gets no gradient
};

// Returns the row that an index names, counted from `first`; or ROWS if it is none of those.
METAL_FUNC uint own_row(device const INDEX* indices, uint position, uint first,
                        constant EmbeddingGradParams& params) {
  const long index = position < params.count ? long(indices[position]) : long(-1);
  const bool is_own = index >= long(first) && index < long(first + ROWS);
  return is_own && index != long(params.padding_row) ? uint(index) - first : ROWS;
}

KERNEL(32 * SIMDGROUPS)
void KERNEL_NAME(device const ELEMENT* grad, device const INDEX* indices, device ELEMENT* out,
                 constant EmbeddingGradParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  const uint first_row = (group.x * SIMDGROUPS + simdgroup_index) * ROWS;
  const uint first_column = group.y * 32 * ITEMS + lane;

  uint occurring = 0;
  for (uint start = 0; start < params.count; start += 32) {
    const uint row = own_row(indices, start + lane, first_row, params);
    occurring |= row < ROWS ? 1u << row : 0u;
  }
  occurring = simd_or(occurring);

  for (uint row = 0; row < ROWS && first_row + row < params.rows; ++row) {
    float sums[ITEMS] = {};
    for (uint start = 0; (occurring >> row & 1) != 0 && start < params.count; start += 32) {
      const bool matches = own_row(indices, start + lane, first_row, params) == row;
      for (uint lanes = uint(simd_vote::vote_t(simd_ballot(matches))); lanes != 0;
           lanes &= lanes - 1) {
        device const ELEMENT* line = grad + (start + ctz(lanes)) * params.columns;
        UNROLL
        for (int i = 0; i < ITEMS; ++i) {
          sums[i] += float(line[min(first_column + 32 * i, params.columns - 1)]);
        }
      }
    }
    UNROLL
    for (int i = 0; i < ITEMS; ++i) {
      if (first_column + 32 * i < params.columns) {
        out[(first_row + row) * params.columns + first_column + 32 * i] = ELEMENT(sums[i]);
      }
    }
  }
}
