// Attention's two kinds of product. A matmul does not care which of a head's columns a fragment's
// rows stand for. So we number them such that each lane reads whole runs of a walked row.
#pragma once

#include "attention/exchange.h"
#include "attention/walk.h"
#include "gemm/fragment_of.h"

using Fragment = simdgroup_matrix<ELEMENT, 8, 8>;

// Holds the owned rows of an operand, and takes their dot products with walked rows.
template <int SIZE>
struct Held {
  CONSTANT int FRAGMENTS = Columns<SIZE>::FRAGMENTS;
  // Longer runs would collide in threadgroup memory's banks.
  CONSTANT int RUN =
      LongestRun<2 * FRAGMENTS, (STAGED ? 2 : WalkedRows<SIZE>::LONGEST_RUN)>::LENGTH;
  CONSTANT int IN_A_RUN = RUN / 2;  // fragments

  Fragment fragments[FRAGMENTS][ACROSS];

  template <typename Rows>
  METAL_FUNC Held(device const ELEMENT* operand, constant HeadStrides& strides,
                  thread const Rows& rows) thread {
    const uint row = rows.share.owned.y;
    const uint first = Columns<SIZE>::first_of(rows.share) + row / 2 * RUN + row % 2;
    const uint step = ALL_VECTORIZED ? 1 : strides.column;
    UNROLL
    for (int n = 0; n < OWNED; ++n) {
      device const ELEMENT* line = operand + rows.offset_to_read(n, strides);
      UNROLL
      for (int f = 0; f < FRAGMENTS; ++f) {
        const int moved = f / IN_A_RUN * 4 * RUN + f % IN_A_RUN * 2;
        ELEMENT element = ELEMENT(0.0f);
        if (Columns<SIZE>::PADDED == SIZE || first + moved < SIZE) {
          element = (line + first * step)[moved * step];
        }
        fragments[f][n / 2].thread_elements()[n % 2] = element;
      }
    }
  }

  METAL_FUNC Block dot(thread const WalkedRows<SIZE>& walked, Share share,
                       threadgroup float* exchanged) const thread {
    simdgroup_float8x8 sums[DOWN][ACROSS];
    UNROLL
    for (int i = 0; i < DOWN * ACROSS; ++i) {
      sums[i / ACROSS][i % ACROSS] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }
    const uint column = Columns<SIZE>::first_of(share) + share.owned.x / 2 * RUN;
    const int2 own = int2(column, share.walked_row(0));
    UNROLL
    for (int f = 0; f < FRAGMENTS; f += IN_A_RUN) {
      UNROLL
      for (int i = 0; i < DOWN; ++i) {
        Run<ELEMENT, RUN> run;
        walked.read(run, own, int2(8 * f, 8 * i));
        UNROLL
        for (int k = 0; k < IN_A_RUN; ++k) {
          const Fragment left = fragment_of(run.at[2 * k], run.at[2 * k + 1]);
          UNROLL
          for (int j = 0; j < ACROSS; ++j) {
            simdgroup_multiply_accumulate(sums[i][j], left, fragments[f + k][j], sums[i][j]);
          }
        }
      }
    }

    float parts[DOWN * OWNED];
    UNROLL
    for (int k = 0; k < DOWN * OWNED; ++k) {
      parts[k] = sums[k / OWNED][k % OWNED / 2].thread_elements()[k % 2];
    }
    const HeadExchange exchange(exchanged, share);
    if (HEAD_SHARES > 1) {
      exchange.publish<DOWN * OWNED>(parts);
    }
    Block block;
    UNROLL
    for (int k = 0; k < DOWN * OWNED; ++k) {
      block.at[k / OWNED][k % OWNED] = HEAD_SHARES > 1 ? exchange.sum_of(k) : parts[k];
    }
    return block;
  }
};

// Holds a weighted sum of walked rows for each owned row.
template <int SIZE>
struct WeightedSums {
  CONSTANT int FRAGMENTS = Columns<SIZE>::FRAGMENTS;
  CONSTANT int RUN = LongestRun<FRAGMENTS, WalkedRows<SIZE>::LONGEST_RUN>::LENGTH;

  simdgroup_float8x8 sums[FRAGMENTS][ACROSS];

  METAL_FUNC WeightedSums() thread {
    UNROLL
    for (int k = 0; k < FRAGMENTS * ACROSS; ++k) {
      sums[k / ACROSS][k % ACROSS] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }
  }

  // The weights are rounded to the operands' type, as a product's factors must be of one.
  METAL_FUNC void add(thread const Block& weights, thread const WalkedRows<SIZE>& walked,
                      Share share) thread {
    const int2 own = int2(column_of(0, share), share.block_start() + share.owned.x);
    UNROLL
    for (int i = 0; i < DOWN; ++i) {
      Fragment right[ACROSS];
      UNROLL
      for (int j = 0; j < ACROSS; ++j) {
        right[j] = fragment_of(ELEMENT(weights.at[i][2 * j]), ELEMENT(weights.at[i][2 * j + 1]));
      }
      UNROLL
      for (int f = 0; f < FRAGMENTS; f += RUN) {
        Run<ELEMENT, RUN> even;
        Run<ELEMENT, RUN> odd;
        walked.read(even, own, int2(8 * f, 8 * i));
        walked.read(odd, own, int2(8 * f, 8 * i + 1));
        UNROLL
        for (int k = 0; k < RUN; ++k) {
          const Fragment left = fragment_of(even.at[k], odd.at[k]);
          UNROLL
          for (int j = 0; j < ACROSS; ++j) {
            simdgroup_multiply_accumulate(sums[f + k][j], left, right[j], sums[f + k][j]);
          }
        }
      }
    }
  }

  METAL_FUNC void scale(int n, float factor) thread {
    UNROLL
    for (int f = 0; f < FRAGMENTS; ++f) {
      sums[f][n / 2].thread_elements()[n % 2] *= factor;
    }
  }

  // Leaves the total of all shares of the walk with the first of them.
  METAL_FUNC void gather(threadgroup float* exchanged, Share share) thread {
    constexpr int AT_ONCE = LongestRun<FRAGMENTS * OWNED, 8>::LENGTH;
    const WalkExchange exchange(exchanged, share);
    UNROLL
    for (int first = 0; WALK_SHARES > 1 && first < FRAGMENTS * OWNED; first += AT_ONCE) {
      float parts[AT_ONCE];
      UNROLL
      for (int k = first; k < first + AT_ONCE; ++k) {
        parts[k - first] = sums[k / OWNED][k % OWNED / 2].thread_elements()[k % 2];
      }
      exchange.publish<AT_ONCE>(parts);
      if (share.of_walk() == 0) {
        UNROLL
        for (int k = first; k < first + AT_ONCE; ++k) {
          sums[k / OWNED][k % OWNED / 2].thread_elements()[k % 2] = exchange.sum_of(k - first);
        }
      }
    }
  }

  // Stores the n-th owned row, times `factor`. The result is dense, and so its rows are aligned.
  template <typename Result, typename Rows>
  METAL_FUNC void store(device Result* result, constant HeadStrides& strides,
                        thread const Rows& rows, int n, float factor) thread {
    constexpr int PIECE = LongestRun<(RUN | SIZE), 4>::LENGTH;
    if (!rows.exists(n) || rows.share.of_walk() != 0) {
      return;
    }
    device Result* line = result + rows.offset(n, strides);
    UNROLL
    for (int f = 0; f < FRAGMENTS; f += PIECE) {
      vec<Result, 4> piece = vec<Result, 4>(Result(0.0f));
      UNROLL
      for (int k = 0; k < PIECE; ++k) {
        piece[k] = Result(sums[f + k][n / 2].thread_elements()[n % 2] * factor);
      }
      const uint column = column_of(f, rows.share);
      if (Columns<SIZE>::PADDED == SIZE || column < SIZE) {
        write_piece<PIECE>(piece, line + column);
      }
    }
  }

 private:
  // Returns the column that this lane's elements of a fragment stand for.
  static METAL_FUNC uint column_of(int f, Share share) {
    return Columns<SIZE>::first_of(share) + f / RUN * 8 * RUN + share.owned.y * RUN + f % RUN;
  }

  template <int PIECE, typename Result>
  static METAL_FUNC void write_piece(vec<Result, 4> piece, device Result* target) {
    if (PIECE == 4) {
      *reinterpret_cast<device vec<Result, 4>*>(target) = piece;
    } else if (PIECE == 2) {
      *reinterpret_cast<device vec<Result, 2>*>(target) = vec<Result, 2>(piece.x, piece.y);
    } else {
      *target = piece.x;
    }
  }
};
