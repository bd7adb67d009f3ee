// All of attention's kernels have one shape. A simdgroup owns ROWS rows, which are queries or keys.
// It holds their operands and their sums in registers, and walks the other side BLOCK rows at a
// time. Every product is transposed, with the owned rows as its columns. So what is walked is
// always the left factor, and a block's scores are the right factor of the next product as they
// lie.
//
// A threadgroup has ROW_SHARES x WALK_SHARES x HEAD_SHARES simdgroups. They divide its owned rows,
// each step of the walk, and the columns of a head that is too wide for one's registers.
// Macros: those five, ELEMENT, HEAD_SIZE and VALUE_SIZE; and ALL_VECTORIZED, which promises that
// every row of every operand is aligned, has unit stride and holds whole 16-byte chunks.
#pragma once

#include "gemm/fragments.h"

CONSTANT int SIMDGROUPS = ROW_SHARES * WALK_SHARES * HEAD_SHARES;
CONSTANT int THREADS = 32 * SIMDGROUPS;
CONSTANT int TILE = ROWS * ROW_SHARES;
CONSTANT int STEP = BLOCK * WALK_SHARES;
CONSTANT int DOWN = BLOCK / 8;
CONSTANT int ACROSS = ROWS / 8;
CONSTANT int OWNED = 2 * ACROSS;  // the rows of which one lane has elements
CONSTANT int WIDTH = 16 / sizeof(ELEMENT);

// One lane's part of a block of scores. [i][n] pairs its i-th walked row with its n-th owned one.
struct Block {
  float at[DOWN][OWNED];
};

// Says what a thread works on.
struct Share {
  uint simdgroup_index;
  uint lane;
  uint2 owned;

  METAL_FUNC Share(uint simdgroup, uint lane_index) thread {
    simdgroup_index = simdgroup;
    lane = lane_index;
    owned = owned_by(lane);
  }

  METAL_FUNC uint of_head() const thread {
    return simdgroup_index % HEAD_SHARES;
  }
  METAL_FUNC uint of_walk() const thread {
    return simdgroup_index / HEAD_SHARES % WALK_SHARES;
  }

  // These count from the start of the threadgroup's tile, and of its step.
  METAL_FUNC uint owned_row(int n) const thread {
    const uint of_rows = ROW_SHARES == 1 ? 0 : simdgroup_index / (HEAD_SHARES * WALK_SHARES);
    return of_rows * ROWS + n / 2 * 8 + owned.x + n % 2;
  }
  METAL_FUNC uint block_start() const thread {
    return of_walk() * BLOCK;
  }
  METAL_FUNC uint walked_row(int i) const thread {
    return block_start() + 8 * i + owned.y;
  }
};

// The columns of a head of SIZE, padded so that each share has whole fragments.
template <int SIZE>
struct Columns {
  CONSTANT int FRAGMENTS = (SIZE + 8 * HEAD_SHARES - 1) / (8 * HEAD_SHARES);
  CONSTANT int PADDED = 8 * FRAGMENTS * HEAD_SHARES;

  static METAL_FUNC uint first_of(Share share) {
    return share.of_head() * 8 * FRAGMENTS;
  }
};

// The eight lanes that have elements of one owned row differ in bits 1, 2 and 4.
METAL_FUNC float max_down_column(float value) {
  value = max(value, simd_shuffle_xor(value, ushort(2)));
  value = max(value, simd_shuffle_xor(value, ushort(4)));
  return max(value, simd_shuffle_xor(value, ushort(16)));
}

METAL_FUNC float sum_down_column(float value) {
  value += simd_shuffle_xor(value, ushort(2));
  value += simd_shuffle_xor(value, ushort(4));
  return value + simd_shuffle_xor(value, ushort(16));
}
