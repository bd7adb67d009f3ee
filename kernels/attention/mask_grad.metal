// Stores the gradient of every score, for an additive mask that needs one. So it skips no block.
// Macros: KERNEL_NAME, and those of the tiling, the walk and the scores.
#include "attention/backward.h"

KERNEL(THREADS)
void KERNEL_NAME(BACKWARD_BUFFERS, device float* score_grads, constant Scales& scales,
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

  const OwnedQueries owned(rows, query, out_grad, logsumexp, deltas);
  Walk walk(key + head.key_start(params.key), params.key, value + head.key_start(params.value),
            params.value, int2(0, int(params.keys)), stage, share);
  while (walk.advance()) {
    const Block grads = owned.score_grads<false>(walk, rows, mask, scales, exchanged);
    UNROLL
    for (int k = 0; k < DOWN * OWNED; ++k) {
      const int n = k % OWNED;
      const uint column = uint(walk.start) + share.walked_row(k / OWNED);
      // Past the length, the values may have made a NaN.
      const float grad = int(column) < head.length ? grads.at[k / OWNED][n] : 0.0f;
      if (rows.exists(n) && column < params.keys && share.of_head() == 0) {
        score_grads[rows.offset(n, params.result) + column] = grad;
      }
    }
  }
}
