// A softmax that meets its scores a block at a time, and scales what it has summed whenever their
// maximum grows. The log-sum-exp is kept as two terms, (shift, log of the sum), since a mask of
// -1e38 in the first would swallow the second. In a row that sees no key, both are LOWEST.
#pragma once

#include "attention/products.h"
#include "attention/scores.h"

struct OnlineSoftmax {
  // With this the largest weight in half is 128, so that small ones stay clear of its denormals.
  CONSTANT float HEADROOM = is_same<ELEMENT, half>::value ? 7.0f * M_LN2_F : 0.0f;

  float shifts[OWNED];
  float totals[OWNED];  // of this lane's weights, until finish()

  METAL_FUNC OnlineSoftmax() thread {
    UNROLL
    for (int n = 0; n < OWNED; ++n) {
      shifts[n] = LOWEST;
      totals[n] = 0.0f;
    }
  }

  // A sink is a score that has no value. It must come first.
  METAL_FUNC void add_sink(int n, float sink, Share share) thread {
    shifts[n] = max(sink - HEADROOM, LOWEST);
    totals[n] = share.owned.y == 0 ? fast::exp(sink - shifts[n]) : 0.0f;
  }

  // Turns the scores into weights.
  METAL_FUNC void add(thread Block& scores, thread WeightedSums<VALUE_SIZE>& sums) thread {
    float needed[OWNED];
    bool has_grown = false;
    UNROLL
    for (int n = 0; n < OWNED; ++n) {
      float largest = scores.at[0][n];
      UNROLL
      for (int i = 1; i < DOWN; ++i) {
        largest = max(largest, scores.at[i][n]);
      }
      needed[n] = largest - HEADROOM;
      has_grown = has_grown || needed[n] > shifts[n];
    }
    // After the first few blocks this is rare.
    if (simd_any(has_grown)) {
      UNROLL
      for (int n = 0; n < OWNED; ++n) {
        shift(n, max(shifts[n], max_down_column(needed[n])), sums);
      }
    }
    UNROLL
    for (int k = 0; k < DOWN * OWNED; ++k) {
      const float weight = fast::exp(scores.at[k / OWNED][k % OWNED] - shifts[k % OWNED]);
      scores.at[k / OWNED][k % OWNED] = weight;
      totals[k % OWNED] += weight;
    }
  }

  // Adds up the lanes, and the shares of the walk.
  METAL_FUNC void finish(thread WeightedSums<VALUE_SIZE>& sums, threadgroup float* exchanged,
                         Share share) thread {
    UNROLL
    for (int n = 0; n < OWNED; ++n) {
      totals[n] = sum_down_column(totals[n]);
    }
    if (WALK_SHARES == 1) {
      return;
    }
    const WalkExchange exchange(exchanged, share);
    exchange.publish<OWNED>(shifts);
    UNROLL
    for (int n = 0; n < OWNED; ++n) {
      shift(n, exchange.max_of(n), sums);
    }
    exchange.publish<OWNED>(totals);
    UNROLL
    for (int n = 0; n < OWNED; ++n) {
      totals[n] = exchange.sum_of(n);
    }
    sums.gather(exchanged, share);
  }

  METAL_FUNC float normaliser(int n) const thread {
    return totals[n] == 0.0f ? 0.0f : 1.0f / totals[n];
  }

  METAL_FUNC float2 logsumexp(int n) const thread {
    return float2(shifts[n], totals[n] == 0.0f ? LOWEST : log(totals[n]));
  }

 private:
  METAL_FUNC void shift(int n, float to, thread WeightedSums<VALUE_SIZE>& sums) thread {
    const float factor = fast::exp(shifts[n] - to);
    shifts[n] = to;
    totals[n] *= factor;
    sums.scale(n, factor);
  }
};
