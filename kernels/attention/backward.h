// Rebuilds a block's weights from the saved log-sum-exp, and takes the gradients of its scores.
// Each backward kernel sums into rows that it alone owns, so none needs an atomic.
#pragma once

#include "attention/products.h"
#include "attention/scores.h"

// A query's delta is the dot product of its output with that output's gradient.
#define BACKWARD_BUFFERS                                                           \
  OPERAND_BUFFERS, device const ELEMENT *out_grad, device const float2 *logsumexp, \
      device const float *deltas

// What backward needs of one query.
struct QueryTerms {
  float2 logsumexp;
  float delta;

  METAL_FUNC float weight(float score) const thread {
    return fast::exp(score - logsumexp.x - logsumexp.y);
  }

  METAL_FUNC float score_grad(float weight, float weight_grad) const thread {
    return weight * (weight_grad - delta);
  }
};

METAL_FUNC QueryTerms terms_of(uint row, device const float2* logsumexp,
                               device const float* deltas) {
  const QueryTerms terms = {logsumexp[row], deltas[row]};
  return terms;
}

// A simdgroup's queries, for the two kernels that walk the keys.
struct OwnedQueries {
  Held<HEAD_SIZE> queries;
  Held<VALUE_SIZE> out_grads;
  Masks<QueryRows> masks;
  QueryTerms terms[OWNED];

  METAL_FUNC OwnedQueries(thread const QueryRows& rows, device const ELEMENT* query,
                          device const ELEMENT* out_grad, device const float2* logsumexp,
                          device const float* deltas) thread
      : queries(query, rows.head.params->query, rows),
        out_grads(out_grad, rows.head.params->out_grad, rows),
        masks(rows) {
    UNROLL
    for (int n = 0; n < OWNED; ++n) {
      terms[n] = terms_of(rows.number(n), logsumexp, deltas);
    }
  }

  // Returns the gradients of the masked scores; or those from BEFORE_SOFTCAP, less the scale.
  template <bool BEFORE_SOFTCAP>
  METAL_FUNC Block score_grads(thread const Walk& walk, thread const QueryRows& rows,
                               device const MASK* mask, constant Scales& scales,
                               threadgroup float* exchanged) const thread {
    Block capped = queries.dot(walk.first, rows.share, exchanged);
    Block grads = out_grads.dot(walk.second, rows.share, exchanged);
    scale_all(capped, scales);
    Block scores = capped;
    masks.apply(scores, mask, rows, walk.start);
    UNROLL
    for (int k = 0; k < DOWN * OWNED; ++k) {
      const int i = k / OWNED;
      const int n = k % OWNED;
      const float slope = BEFORE_SOFTCAP ? slope_at(capped.at[i][n], scales) : 1.0f;
      grads.at[i][n] =
          slope * terms[n].score_grad(terms[n].weight(scores.at[i][n]), grads.at[i][n]);
    }
    return grads;
  }
};
