// Joins the splits of forward.metal, weighting each by its share of the softmax's denominator.
// A simdgroup takes 32 columns of one query. Its lanes stand for splits, and then for columns.
// Macros: KERNEL_NAME, RESULT, THREADS.
#include "divisor.h"
#include "strided.h"

CONSTANT float LOWEST = -FLT_MAX;

struct MergeParams {
  uint splits;
  uint all_rows;
  uint value_size;
  Divisor pieces;  // of a row
  Axes rows;       // of the output
};

KERNEL(THREADS)
void KERNEL_NAME(device const float* parts, device const float2* parts_logsumexp,
                 device RESULT* out, device float2* logsumexp, constant MergeParams& params,
                 uint index [[thread_position_in_grid]], uint lane [[thread_index_in_simdgroup]]) {
  const uint2 piece_and_row = split(index / 32, params.pieces);
  const uint row = piece_and_row.y;
  const uint column = 32 * piece_and_row.x + lane;
  if (row >= params.all_rows) {
    return;
  }
  parts += row * params.value_size + min(column, params.value_size - 1);

  float shift = LOWEST;
  float total = 0.0f;
  float sum = 0.0f;
  for (uint first = 0; first < params.splits; first += 32) {
    float2 own = float2(LOWEST);
    if (first + lane < params.splits) {
      own = parts_logsumexp[(first + lane) * params.all_rows + row];
    }
    const float new_shift = max(shift, simd_max(own.x));
    const float factor = fast::exp(shift - new_shift);
    const float weight = fast::exp(own.x - new_shift + own.y);
    shift = new_shift;
    total = total * factor + simd_sum(weight);
    sum *= factor;

    // A split that had no keys has written no part.
    const uint written = uint(simd_vote::vote_t(simd_ballot(own.y != LOWEST)));
    float values[32];
    UNROLL
    for (int i = 0; i < 32; ++i) {
      const uint start = (first + i) * params.all_rows * params.value_size;
      values[i] = (written >> i & 1) != 0 ? parts[start] : 0.0f;
    }
    UNROLL
    for (int i = 0; i < 32; ++i) {
      sum = fma(simd_shuffle(weight, ushort(i)), values[i], sum);
    }
  }

  if (column < params.value_size) {
    out[offset_of(row, params.rows) + column] = RESULT(total == 0.0f ? 0.0f : sum / total);
  }
  if (column == 0) {
    logsumexp[row] = float2(shift, total == 0.0f ? LOWEST : log(total));
  }
}
