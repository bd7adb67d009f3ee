// The gradients of the key and the value. A threadgroup owns a tile of keys, and walks the queries
// that see them, for each head of the group in turn.
// Macros: KERNEL_NAME, and those of the tiling, the walk and the scores.
#include "attention/backward.h"

KERNEL(THREADS)
void KERNEL_NAME(BACKWARD_BUFFERS, device ELEMENT* key_grad, device ELEMENT* value_grad,
                 constant Scales& scales, constant AttentionParams& params,
                 uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup uint4 stage[STAGE_CHUNKS];
  threadgroup float exchanged[EXCHANGE_FLOATS];

  const Share share(simdgroup_index, lane);
  const uint2 place = place_of(group, params);
  KeyHead head(params, place.y);
  head.read_length(lengths);
  const KeyRows rows(head, share, place.x);
  const int2 queries = rows.visible_to_tile();

  const Held<HEAD_SIZE> keys(key, params.key, rows);
  const Held<VALUE_SIZE> values(value, params.value, rows);
  const Masks<KeyRows> masks(rows);
  WeightedSums<HEAD_SIZE> key_sums;
  WeightedSums<VALUE_SIZE> value_sums;

  for (uint member = 0; member < params.group.value && queries.x < queries.y; ++member) {
    device const MASK* own_mask = mask + head.query_start(params.mask, member);
    Walk walk(query + head.query_start(params.query, member), params.query,
              out_grad + head.query_start(params.out_grad, member), params.out_grad, queries, stage,
              share);
    while (walk.advance()) {
      QueryTerms terms[DOWN];
      UNROLL
      for (int i = 0; i < DOWN; ++i) {
        const uint walked = min(uint(walk.start) + share.walked_row(i), params.queries - 1);
        terms[i] = terms_of(head.row_number(member, walked), logsumexp, deltas);
      }
      Block capped = keys.dot(walk.first, share, exchanged);
      Block grads = values.dot(walk.second, share, exchanged);
      scale_all(capped, scales);
      Block weights = capped;
      masks.apply(weights, own_mask, rows, walk.start);
      UNROLL
      for (int k = 0; k < DOWN * OWNED; ++k) {
        const int i = k / OWNED;
        const int n = k % OWNED;
        weights.at[i][n] = terms[i].weight(weights.at[i][n]);
        grads.at[i][n] = slope_at(capped.at[i][n], scales) *
                         terms[i].score_grad(weights.at[i][n], grads.at[i][n]);
      }
      value_sums.add(weights, walk.second, share);
      key_sums.add(grads, walk.first, share);
    }
  }

  key_sums.gather(exchanged, share);
  value_sums.gather(exchanged, share);
  UNROLL
  for (int n = 0; n < OWNED; ++n) {
    key_sums.store(key_grad, params.result, rows, n, scales.scale);
    value_sums.store(value_grad, params.value_grad, rows, n, 1.0f);
  }
}
