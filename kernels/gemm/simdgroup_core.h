// This core runs on M1 and later. It holds a simdgroup's share of a tile as 8 x 8 float fragments.
// It knows nothing of where operands come from; that is its loaders' job.
#pragma once

#include "gemm/staged_tile.h"

template <typename T, int ROWS, int COLUMNS, int DEPTH>
struct SimdgroupCore {
  CONSTANT int DOWN = ROWS / 8;
  CONSTANT int ACROSS = COLUMNS / 8;

  simdgroup_matrix<float, 8, 8> sums[DOWN][ACROSS];
  uint2 corner;  // (column, row) of this share within the threadgroup's tile

  METAL_FUNC explicit SimdgroupCore(uint2 corner_in_tile) thread {
    corner = corner_in_tile;
    UNROLL
    for (int i = 0; i < DOWN; ++i) {
      UNROLL
      for (int j = 0; j < ACROSS; ++j) {
        sums[i][j] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
      }
    }
  }

  // With OVERLAP the next tile's loads run during this tile's arithmetic, at a cost in registers.
  template <bool OVERLAP, typename LoaderA, typename LoaderB>
  METAL_FUNC void multiply(thread LoaderA& a, thread LoaderB& b, uint k) thread {
    if (OVERLAP) {
      multiply_overlapping(a, b, int(k));
    } else {
      multiply_in_turn(a, b, int(k));
    }
  }

  // `origin` is the tile's (column, row) in the output, and `size` the output's (n, m).
  template <typename Output>
  METAL_FUNC void finish(thread const Output& output, uint2 origin, uint2 size, uint lane) thread {
    const uint2 start = origin + corner;
    const uint2 owned = owned_by(lane);
    if (start.x + COLUMNS <= size.x && start.y + ROWS <= size.y) {
      write<false>(output, start + owned, size);
    } else {
      write<true>(output, start + owned, size);
    }
  }

 private:
  template <typename LoaderA, typename LoaderB>
  METAL_FUNC void multiply_in_turn(thread LoaderA& a, thread LoaderB& b, int depth_left) thread {
    for (; depth_left >= DEPTH; depth_left -= DEPTH) {
      fetch<false>(a, b, DEPTH);
      restage(a.tile, b.tile);
      multiply_stage(a.tile, b.tile);
    }
    if (depth_left > 0) {
      fetch<true>(a, b, depth_left);
      restage(a.tile, b.tile);
      multiply_stage(a.tile, b.tile);
    }
  }

  // The loads end each turn of the loop. Anywhere else, a compiler that is short of registers moves
  // them down behind the arithmetic.
  template <typename LoaderA, typename LoaderB>
  METAL_FUNC void multiply_overlapping(thread LoaderA& a, thread LoaderB& b,
                                       int depth_left) thread {
    fetch<true>(a, b, depth_left);
    restage(a.tile, b.tile);
    fetch<true>(a, b, depth_left - DEPTH);
    for (; depth_left >= 3 * DEPTH; depth_left -= DEPTH) {
      multiply_stage(a.tile, b.tile);
      restage(a.tile, b.tile);
      fetch<false>(a, b, DEPTH);
    }
    for (; depth_left > 0; depth_left -= DEPTH) {
      multiply_stage(a.tile, b.tile);
      if (depth_left > DEPTH) {
        restage(a.tile, b.tile);
        fetch<true>(a, b, depth_left - 2 * DEPTH);
      }
    }
  }

  template <bool PARTIAL, typename LoaderA, typename LoaderB>
  static METAL_FUNC void fetch(thread LoaderA& a, thread LoaderB& b, int depth_left) {
    a.template fetch<PARTIAL>(uint(max(depth_left, 0)));
    b.template fetch<PARTIAL>(uint(max(depth_left, 0)));
  }

  template <typename TileA, typename TileB>
  METAL_FUNC void multiply_stage(thread const TileA& a, thread const TileB& b) thread {
    UNROLL
    for (int k = 0; k < DEPTH; k += 8) {
      simdgroup_matrix<T, 8, 8> left[DOWN];
      simdgroup_matrix<T, 8, 8> right[ACROSS];
      UNROLL
      for (int i = 0; i < DOWN; ++i) {
        TileA::template load_block<true>(left[i], a.staged_from(corner.y), 8 * i, k);
      }
      UNROLL
      for (int j = 0; j < ACROSS; ++j) {
        TileB::template load_block<false>(right[j], b.staged_from(corner.x), 8 * j, k);
      }
      UNROLL
      for (int i = 0; i < DOWN; ++i) {
        UNROLL
        for (int j = 0; j < ACROSS; ++j) {
          simdgroup_multiply_accumulate(sums[i][j], left[i], right[j], sums[i][j]);
        }
      }
    }
  }

  template <bool ON_EDGE, typename Output>
  METAL_FUNC void write(thread const Output& output, uint2 first, uint2 size) thread {
    float2 values[DOWN][ACROSS];
    UNROLL
    for (int i = 0; i < DOWN; ++i) {
      UNROLL
      for (int j = 0; j < ACROSS; ++j) {
        const float2 pair =
            float2(sums[i][j].thread_elements()[0], sums[i][j].thread_elements()[1]);
        const uint2 at = first + uint2(8 * j, 8 * i);
        values[i][j] = ON_EDGE ? output.apply_on_edge(pair, at.y, at.x)
                               : output.apply_to_pair(pair, at.y, at.x);
      }
    }
    UNROLL
    for (int i = 0; i < DOWN; ++i) {
      UNROLL
      for (int j = 0; j < ACROSS; ++j) {
        const uint2 at = first + uint2(8 * j, 8 * i);
        if (!ON_EDGE || (at.y < size.y && at.x + 1 < size.x)) {
          output.store_pair(values[i][j], at.y, at.x);
        } else if (at.y < size.y && at.x < size.x) {
          output.store(values[i][j].x, at.y, at.x);
        }
      }
    }
  }
};
