// Says where attention's operands are, and which keys each query sees. Python packs these structs
// by reading this text.
#pragma once

#include "divisor.h"

// Strides in elements. A stride of 0 broadcasts.
struct HeadStrides {
  uint column;
  uint row;
  uint head;
  uint inner_batch;
  uint outer_batch;
};

struct AttentionParams {
  uint queries;
  uint keys;    // that the buffer has room for
  uint behind;  // a query sees this many keys before its own position,
  uint ahead;   // and this many after it
  uint has_length;
  uint has_sinks;
  uint splits;    // of the keys, among threadgroups
  uint all_rows;  // the queries of all heads, in the whole batch
  Divisor group;  // the query heads that share a key head
  Divisor key_heads;
  Divisor interleaved;  // see place_of()
  Divisor inner_batch;
  HeadStrides query;
  HeadStrides key;
  HeadStrides value;
  HeadStrides mask;
  HeadStrides sinks;
  HeadStrides length;
  HeadStrides out_grad;
  HeadStrides result;      // the kernel's first. Its columns are adjacent
  HeadStrides value_grad;  // and so are these
};

// These may change from call to call without a new plan.
struct Scales {
  float scale;
  float softcap;
};

// Returns a threadgroup's tile, and its key head in the whole batch. A few heads take turns, so
// that under a causal mask no long tile is left to start last.
METAL_FUNC uint2 place_of(uint3 group, constant AttentionParams& params) {
  const uint2 turn_and_tile = split(group.x, params.interleaved);
  return uint2(turn_and_tile.y, group.z * params.interleaved.value + turn_and_tile.x);
}

// A threadgroup works on one key head of one sequence, and on the query heads that share it.
// Those are the members of its group.
struct KeyHead {
  constant AttentionParams* params;
  uint index;  // among the key heads of the whole batch
  uint head;
  uint2 sequence;  // on the inner and the outer axis of the batch
  int length;      // how many keys exist
  int position;    // of the first query

  METAL_FUNC KeyHead(constant AttentionParams& all, uint index_in_batch) thread {
    params = &all;
    index = index_in_batch;
    const uint2 head_and_sequence = split(index, all.key_heads);
    head = head_and_sequence.x;
    sequence = split(head_and_sequence.y, all.inner_batch);
    length = int(all.keys);
    position = 0;
  }

  template <typename Length>
  METAL_FUNC void read_length(device const Length* lengths) thread {
    if (params->has_length) {
      const long given = long(lengths[sequence_start(params->length)]);
      length = given < 0 ? 0 : given < long(length) ? int(given) : length;
      position = length - int(params->queries);
    }
  }

  METAL_FUNC uint key_start(constant HeadStrides& strides) const thread {
    return sequence_start(strides) + head * strides.head;
  }

  METAL_FUNC uint query_start(constant HeadStrides& strides, uint member) const thread {
    return sequence_start(strides) + (head * params->group.value + member) * strides.head;
  }

  // Finds a query in the dense tensors that hold one item for each, such as the log-sum-exp.
  METAL_FUNC uint row_number(uint member, uint query) const thread {
    return (index * params->group.value + member) * params->queries + query;
  }

  // Each returns a range, as (first, end). Neither bound falls as the argument grows.
  METAL_FUNC int2 keys_seen_by(int query) const thread {
    const int own = position + query;
    return int2(max(own - int(params->behind), 0), min(own + int(params->ahead) + 1, length));
  }

  METAL_FUNC int2 queries_that_see(int key) const thread {
    const int own = key - position;
    const int count = int(params->queries);
    const int first = key < length ? max(own - int(params->ahead), 0) : count;
    return int2(first, min(own + int(params->behind) + 1, count));
  }

 private:
  METAL_FUNC uint sequence_start(constant HeadStrides& strides) const thread {
    return sequence.x * strides.inner_batch + sequence.y * strides.outer_batch;
  }
};
