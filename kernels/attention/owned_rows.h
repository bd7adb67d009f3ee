// The rows that a threadgroup owns. Each method that takes `n` is about a lane's n-th one.
// A row past the end reads the last one again, for sums that nobody stores.
#pragma once

#include "attention/params.h"
#include "attention/tiling.h"

// These are the queries of a whole group of heads, interleaved. So one load of a key serves them
// all, and a tile spans few positions.
struct QueryRows {
  KeyHead head;
  Share share;
  uint first;
  uint count;

  // Under a causal mask the last tiles take longest, so they start first.
  METAL_FUNC QueryRows(KeyHead key_head, Share own, uint tile_from_the_end) thread : head(key_head),
                                                                                     share(own) {
    count = head.params->queries * head.params->group.value;
    first = ((count - 1) / TILE - tile_from_the_end) * TILE;
  }

  METAL_FUNC bool exists(int n) const thread {
    return first + share.owned_row(n) < count;
  }

  METAL_FUNC uint offset(int n, constant HeadStrides& strides) const thread {
    const uint2 at = member_and_query(share.owned_row(n));
    return head.query_start(strides, at.x) + at.y * strides.row;
  }

  METAL_FUNC uint offset_to_read(int n, constant HeadStrides& strides) const thread {
    return offset(n, strides);
  }

  METAL_FUNC uint number(int n) const thread {
    const uint2 at = member_and_query(share.owned_row(n));
    return head.row_number(at.x, at.y);
  }

  // Each returns a range of the walked rows: those that one row sees, and those that any does.
  METAL_FUNC int2 visible(int n) const thread {
    return seen_by(share.owned_row(n));
  }
  METAL_FUNC int2 visible_to_tile() const thread {
    return int2(seen_by(0).x, seen_by(TILE - 1).y);
  }

  METAL_FUNC uint mask_line(int n) const thread {
    return offset(n, head.params->mask);
  }
  METAL_FUNC uint along_mask_line(uint key) const thread {
    return min(key, head.params->keys - 1) * head.params->mask.column;
  }

 private:
  METAL_FUNC uint2 member_and_query(uint row) const thread {
    return split(min(first + row, count - 1), head.params->group);
  }

  METAL_FUNC int2 seen_by(uint row) const thread {
    return head.keys_seen_by(int(member_and_query(row).y));
  }
};

// The mask that goes with these is that of one query head.
struct KeyRows {
  KeyHead head;
  Share share;
  uint first;

  METAL_FUNC KeyRows(KeyHead key_head, Share own, uint tile) thread : head(key_head), share(own) {
    first = tile * TILE;
  }

  METAL_FUNC bool exists(int n) const thread {
    return key(n) < head.params->keys;
  }

  METAL_FUNC uint offset(int n, constant HeadStrides& strides) const thread {
    return head.key_start(strides) + key(n) * strides.row;
  }

  // The buffer may hold anything past its length, even NaN.
  METAL_FUNC uint offset_to_read(int n, constant HeadStrides& strides) const thread {
    return head.key_start(strides) + key_to_read(n) * strides.row;
  }

  METAL_FUNC int2 visible(int n) const thread {
    return head.queries_that_see(int(key(n)));
  }
  METAL_FUNC int2 visible_to_tile() const thread {
    return int2(head.queries_that_see(int(first)).x,
                head.queries_that_see(int(first) + TILE - 1).y);
  }

  METAL_FUNC uint mask_line(int n) const thread {
    return key_to_read(n) * head.params->mask.column;
  }
  METAL_FUNC uint along_mask_line(uint query) const thread {
    return min(query, head.params->queries - 1) * head.params->mask.row;
  }

 private:
  METAL_FUNC uint key(int n) const thread {
    return first + share.owned_row(n);
  }

  METAL_FUNC uint key_to_read(int n) const thread {
    return min(key(n), uint(max(head.length - 1, 0)));
  }
};
