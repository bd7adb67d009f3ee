// Simdgroups that share a sum add up their parts through threadgroup memory, in a fixed order.
#pragma once

#include "attention/tiling.h"

CONSTANT int EXCHANGED_BY_A_LANE = DOWN * OWNED < 8 ? 8 : DOWN * OWNED;
CONSTANT int EXCHANGE_FLOATS = WALK_SHARES * HEAD_SHARES > 1 ? EXCHANGED_BY_A_LANE * THREADS : 1;

// It joins SHARES simdgroups whose indices lie APART.
template <int SHARES, int APART>
struct Exchange {
  threadgroup float* own;
  threadgroup const float* of_first;

  METAL_FUNC Exchange(threadgroup float* memory, Share share) thread {
    const uint index = share.simdgroup_index;
    own = memory + 32 * index + share.lane;
    of_first = own - 32 * (index / APART % SHARES * APART);
  }

  // All of the threadgroup must call it.
  template <int COUNT>
  METAL_FUNC void publish(thread const float* values) const thread {
    static_assert(COUNT <= EXCHANGED_BY_A_LANE, "the values must fit");
    threadgroup_barrier(mem_flags::mem_threadgroup);  // all have read the last ones
    UNROLL
    for (int i = 0; i < COUNT; ++i) {
      own[i * THREADS] = values[i];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);  // all have written these
  }

  METAL_FUNC float sum_of(int i) const thread {
    float sum = of_first[i * THREADS];
    UNROLL
    for (int share = 1; share < SHARES; ++share) {
      sum += of_first[i * THREADS + 32 * APART * share];
    }
    return sum;
  }

  METAL_FUNC float max_of(int i) const thread {
    float largest = of_first[i * THREADS];
    UNROLL
    for (int share = 1; share < SHARES; ++share) {
      largest = max(largest, of_first[i * THREADS + 32 * APART * share]);
    }
    return largest;
  }
};

using HeadExchange = Exchange<HEAD_SHARES, 1>;
using WalkExchange = Exchange<WALK_SHARES, HEAD_SHARES>;
