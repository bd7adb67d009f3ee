// The query's gradient. A threadgroup owns a tile of queries, and walks the keys that they see.
// Macros: KERNEL_NAME, and those of the tiling, the walk and the scores.
#include "attention/backward.h"

KERNEL(THREADS)
void KERNEL_NAME(BACKWARD_BUFFERS, device ELEMENT* query_grad, constant Scales& scales,
                 constant AttentionParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup uint4 stage[STAGE_CHUNKS];
  threadgroup float exchanged[EXCHANGE_FLOATS];

  const Share share(simdgroup_index, lane);
  const uint2 place = place_of(group, params);
  KeyHead head(params, place.y);
  head.read_length(lengths);
  const QueryRows rows(head, share, place.x);
  const int2 keys = rows.visible_to_tile();

  WeightedSums<HEAD_SIZE> sums;
  if (keys.x < keys.y) {
    const OwnedQueries owned(rows, query, out_grad, logsumexp, deltas);
    Walk walk(key + head.key_start(params.key), params.key, value + head.key_start(params.value),
              params.value, keys, stage, share);
    while (walk.advance()) {
      const Block grads = owned.score_grads<true>(walk, rows, mask, scales, exchanged);
      sums.add(grads, walk.first, share);
    }
  }

  sums.gather(exchanged, share);
  UNROLL
  for (int n = 0; n < OWNED; ++n) {
    sums.store(query_grad, params.result, rows, n, scales.scale);
  }
}
