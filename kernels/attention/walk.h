// Walks a range of rows of two operands, STEP at a time: keys and values, or else queries and the
// output's gradient. No row outside the range is read.
// Macros: STAGED, which takes them through threadgroup memory; and PREFETCH, which loads the next
// step during this one's arithmetic, at a cost in registers.
#pragma once

#include "attention/params.h"
#include "attention/runs.h"
#include "attention/tiling.h"
#include "gemm/tile_loader.h"

// WalkedRows::read takes a (column, row) of the step in two parts: a lane's own, and a constant.
// The compiler then folds the second into the load.
#if STAGED

// Rows past the end of the range hold zeros, and columns past SIZE repeat earlier ones.
template <int SIZE>
struct WalkedRows {
  using Tile =
      StagedTile<ELEMENT, Columns<SIZE>::PADDED, STEP, WIDTH, THREADS, false, ALL_VECTORIZED>;

  CONSTANT int STAGE_CHUNKS = STEP * Tile::PITCH / WIDTH;
  CONSTANT int LONGEST_RUN = WIDTH;

  TileLoader<Tile> loader;

  METAL_FUNC WalkedRows(device const ELEMENT* first, constant HeadStrides& strides,
                        threadgroup uint4* stage, uint thread_index) thread
      : loader(first, ALL_VECTORIZED ? 1 : strides.column, strides.row, 0, SIZE,
               reinterpret_cast<threadgroup typename Tile::Chunk*>(stage), thread_index) {}

  template <int LENGTH>
  METAL_FUNC void read(thread Run<ELEMENT, LENGTH>& run, int2 own, int2 moved) const thread {
    threadgroup const ELEMENT* first = loader.tile.staged_from(own.x) + own.y * Tile::PITCH;
    run.read_staged(first + (moved.y * Tile::PITCH + moved.x));
  }
};

#else

// Rows past the end of the range, and columns past SIZE, repeat earlier ones.
template <int SIZE>
struct WalkedRows {
  CONSTANT int STAGE_CHUNKS = 1;
  CONSTANT int LONGEST_RUN = ALL_VECTORIZED ? WIDTH : 2;

  device const ELEMENT* source;
  constant HeadStrides* strides;
  uint first_row;  // of this step
  uint last_row;

  METAL_FUNC WalkedRows(device const ELEMENT* first, constant HeadStrides& own, threadgroup uint4*,
                        uint) thread {
    source = first;
    strides = &own;
  }

  template <int LENGTH>
  METAL_FUNC void read(thread Run<ELEMENT, LENGTH>& run, int2 own, int2 moved) const thread {
    const uint row = min(first_row + uint(own.y + moved.y), last_row);
    device const ELEMENT* line = source + row * strides->row;
    if (ALL_VECTORIZED && Columns<SIZE>::PADDED == SIZE) {
      run.read(line + own.x + moved.x);
    } else if (ALL_VECTORIZED) {
      run.read(line + min(own.x + moved.x, SIZE - LENGTH));
    } else {
      UNROLL
      for (int i = 0; i < LENGTH; ++i) {
        run.at[i] = line[uint(min(own.x + moved.x + i, SIZE - 1)) * strides->column];
      }
    }
  }
};

#endif

CONSTANT int STAGE_CHUNKS =
    WalkedRows<HEAD_SIZE>::STAGE_CHUNKS + WalkedRows<VALUE_SIZE>::STAGE_CHUNKS;

struct Walk {
  WalkedRows<HEAD_SIZE> first;
  WalkedRows<VALUE_SIZE> second;
  int2 range;
  int start;  // of this step

  // The pointers are to each operand's row 0. The range must not be empty.
  METAL_FUNC Walk(device const ELEMENT* first_rows, constant HeadStrides& first_strides,
                  device const ELEMENT* second_rows, constant HeadStrides& second_strides,
                  int2 rows, threadgroup uint4* stage, Share share) thread
      : first(first_rows + uint(rows.x) * first_strides.row, first_strides, stage,
              32 * share.simdgroup_index + share.lane),
        second(second_rows + uint(rows.x) * second_strides.row, second_strides,
               stage + WalkedRows<HEAD_SIZE>::STAGE_CHUNKS,
               32 * share.simdgroup_index + share.lane) {
    range = rows;
    start = rows.x - STEP;
#if STAGED && PREFETCH
    fetch(rows.y - rows.x);
#endif
  }

  // Moves to the next step, if there is one. All of the threadgroup must call it.
  METAL_FUNC bool advance() thread {
    start += STEP;
    if (start >= range.y) {
      return false;
    }
#if !STAGED
    first.first_row = uint(start - range.x);
    first.last_row = uint(range.y - 1 - range.x);
    second.first_row = first.first_row;
    second.last_row = first.last_row;
#elif PREFETCH
    restage(first.loader.tile, second.loader.tile);
    fetch(max(range.y - start - STEP, 0));
#else
    fetch(range.y - start);
    restage(first.loader.tile, second.loader.tile);
#endif
    return true;
  }

#if STAGED
 private:
  METAL_FUNC void fetch(int rows_left) thread {
    first.loader.fetch<true>(uint(rows_left));
    second.loader.fetch<true>(uint(rows_left));
  }
#endif
};
