// Attention's forward pass, for prefill and for decoding. A threadgroup owns a tile of queries, and
// walks one split of the keys that they see. With several splits, RESULT is float, each split has
// a whole result of its own, and merge.metal follows.
// Macros: KERNEL_NAME, RESULT, SINK, and those of the tiling, the walk and the scores.
#include "attention/online_softmax.h"

CONSTANT int LEAST_STEPS_IN_A_SPLIT = 2;

// The splits divide the keys that are visible, and so follow kv_length and not the buffer.
METAL_FUNC int2 split_of(int2 keys, uint index, uint splits) {
  if (splits == 1 || keys.y <= keys.x) {
    return keys;
  }
  const uint steps = uint(keys.y - keys.x + STEP - 1) / STEP;
  const int length = STEP * max(int((steps + splits - 1) / splits), LEAST_STEPS_IN_A_SPLIT);
  const int first = keys.x + int(index) * length;
  return int2(first, min(first + length, keys.y));
}

METAL_FUNC void store_logsumexp(device float2* target, thread const OnlineSoftmax& softmax,
                                thread const QueryRows& rows) {
  const Share share = rows.share;
  UNROLL
  for (int n = 0; n < OWNED; ++n) {
    if (rows.exists(n) && share.owned.y + share.of_walk() + share.of_head() == 0) {
      target[rows.number(n)] = softmax.logsumexp(n);
    }
  }
}

KERNEL(THREADS)
void KERNEL_NAME(OPERAND_BUFFERS, device const SINK* sinks, device RESULT* out,
                 device float2* logsumexp, constant Scales& scales,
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
  const int2 keys = split_of(rows.visible_to_tile(), group.y, params.splits);
  out += group.y * params.all_rows * VALUE_SIZE;
  logsumexp += group.y * params.all_rows;

  OnlineSoftmax softmax;
  if (group.y > 0 && keys.y <= keys.x) {
    store_logsumexp(logsumexp, softmax, rows);  // which tells the merge to leave this split out
    return;
  }
  if (params.has_sinks && group.y + share.of_walk() == 0) {
    UNROLL
    for (int n = 0; n < OWNED; ++n) {
      softmax.add_sink(n, float(sinks[rows.offset(n, params.sinks)]), share);
    }
  }

  WeightedSums<VALUE_SIZE> sums;
  if (keys.x < keys.y) {
    const Held<HEAD_SIZE> queries(query, params.query, rows);
    const Masks<QueryRows> masks(rows);
    Walk walk(key + head.key_start(params.key), params.key, value + head.key_start(params.value),
              params.value, keys, stage, share);
    while (walk.advance()) {
      Block scores = queries.dot(walk.first, share, exchanged);
      scale_all(scores, scales);
      masks.apply(scores, mask, rows, walk.start);
      softmax.add(scores, sums);
      sums.add(scores, walk.second, share);
    }
  }

  softmax.finish(sums, exchanged, share);
  store_logsumexp(logsumexp, softmax, rows);
  UNROLL
  for (int n = 0; n < OWNED; ++n) {
    sums.store(out, params.result, rows, n, softmax.normaliser(n));
  }
}
