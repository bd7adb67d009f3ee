// Multiplies ROWS rows of a by COLUMNS columns of b, with all of a threadgroup along k. As in
// gemm/thin.metal, lanes fill fragments straight from device memory, each with WIDTH neighbours
// along k. But the two operands have types of their own.
// Macros: INNER, to which both are rounded.
#pragma once

#include "gemm/fragment_of.h"
#include "gemm/patch_loader.h"

CONSTANT int SIMDGROUPS = 8;
CONSTANT int THREADS = 32 * SIMDGROUPS;
CONSTANT int ROWS = 16;
CONSTANT int DOWN = ROWS / 8;

// Holds ROWS x COLUMNS sums. A lane's columns, two from each fragment, are neighbours.
template <int COLUMNS>
struct Sums {
  CONSTANT int ACROSS = COLUMNS / 8;

  simdgroup_float8x8 at[DOWN][ACROSS];

  METAL_FUNC Sums() thread {
    UNROLL
    for (int i = 0; i < DOWN * ACROSS; ++i) {
      at[i / ACROSS][i % ACROSS] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }
  }

  static METAL_FUNC uint first_column(uint lane) {
    return owned_by(lane).x * ACROSS;
  }

  // A lane's patch of a is DOWN x (2 * WIDTH), and that of b is (2 * ACROSS) x WIDTH.
  template <int WIDTH, typename A, typename B>
  METAL_FUNC void add(thread const A& a, thread const B& b) thread {
    UNROLL
    for (int j = 0; j < WIDTH; ++j) {
      UNROLL
      for (int i = 0; i < DOWN * ACROSS; ++i) {
        const int row = i / ACROSS;
        const int column = i % ACROSS;
        simdgroup_multiply_accumulate(
            at[row][column], fragment_of(rounded(a.at(row, j)), rounded(a.at(row, WIDTH + j))),
            fragment_of(rounded(b.at(2 * column, j)), rounded(b.at(2 * column + 1, j))),
            at[row][column]);
      }
    }
  }

  METAL_FUNC float2 pair(int row, int column) thread {
    return float2(at[row][column].thread_elements()[0], at[row][column].thread_elements()[1]);
  }

 private:
  template <typename T>
  static METAL_FUNC INNER rounded(T value) {
    return INNER(float(value));
  }
};

template <int COLUMNS, int WIDTH>
struct ThinProduct {
  CONSTANT int STEP = 8 * WIDTH;
  CONSTANT int SHARED_FLOATS = SIMDGROUPS * ROWS * COLUMNS;

  template <typename T, bool VECTORIZED>
  using LoaderA = PatchLoader<T, DOWN, 2 * WIDTH, true, VECTORIZED>;
  template <typename T, bool K_CONTIGUOUS, bool VECTORIZED>
  using LoaderB = PatchLoader<T, COLUMNS / 4, WIDTH, K_CONTIGUOUS, VECTORIZED>;

  // Leaves each simdgroup's sums in `shared`, and waits for all of them.
  template <typename A, typename B>
  static METAL_FUNC void run(thread A& a, thread B& b, uint depth, threadgroup float* shared,
                             uint simdgroup_index, uint lane) {
    const uint2 owned = owned_by(lane);
    Sums<COLUMNS> sums;
    uint k = simdgroup_index * STEP;
    for (; k + STEP <= depth; k += SIMDGROUPS * STEP) {
      a.template fetch<false>(k + owned.x * WIDTH, depth);
      b.template fetch<false>(k + owned.y * WIDTH, depth);
      sums.template add<WIDTH>(a, b);
    }
    if (k < depth) {
      a.template fetch<true>(k + owned.x * WIDTH, depth);
      b.template fetch<true>(k + owned.y * WIDTH, depth);
      sums.template add<WIDTH>(a, b);
    }
    UNROLL
    for (int i = 0; i < DOWN * COLUMNS / 8; ++i) {
      const uint row = simdgroup_index * ROWS + i % DOWN * 8 + owned.y;
      const uint first = row * COLUMNS + Sums<COLUMNS>::first_column(lane) + i / DOWN * 2;
      const float2 pair = sums.pair(i % DOWN, i / DOWN);
      shared[first] = pair.x;
      shared[first + 1] = pair.y;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // `index` counts through the tile, row by row.
  static METAL_FUNC float total(threadgroup const float* shared, uint index) {
    float sum = 0.0f;
    UNROLL
    for (int share = 0; share < SIMDGROUPS; ++share) {
      sum += shared[share * ROWS * COLUMNS + index];
    }
    return sum;
  }
};
