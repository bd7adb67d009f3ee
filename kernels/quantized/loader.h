// Feeds either GEMM core with a packed weight as its operand b. The lines of the tile are always
// the weight's rows. So they run along k in the forward pass, and along n in the input's gradient.
#pragma once

#include "gemm/params.h"
#include "gemm/staged_tile.h"
#include "quantized/decoder.h"

// It stands in for a StagedTile, and has the layout of `Dense`. But its threads hold packed runs,
// which they dequantize only as they write the stage.
template <typename Dense, int THREADS>
struct PackedTile {
  CONSTANT int LINES = Dense::LINES;
  CONSTANT int LINE_LENGTH = Dense::LINE_LENGTH;
  CONSTANT int PITCH = Dense::PITCH;
  CONSTANT int SHARE = LINES * LINE_LENGTH / THREADS;
  CONSTANT int RUN = SHARE >= 32 && LINE_LENGTH % 32 == 0   ? 32
                     : SHARE >= 16 && LINE_LENGTH % 16 == 0 ? 16
                                                            : 8;
  CONSTANT int RUNS_PER_LINE = LINE_LENGTH / RUN;
  CONSTANT int RUNS = LINES * RUNS_PER_LINE;
  CONSTANT int TURNS = (RUNS + THREADS - 1) / THREADS;

  threadgroup uint4* stage;
  Levels levels;
  uint thread_index;
  Decoder<RUN> held[TURNS];

  METAL_FUNC bool takes_part(int turn) const thread {
    return RUNS % THREADS == 0 || turn * THREADS + thread_index < RUNS;
  }
  METAL_FUNC uint line(int turn) const thread {
    return (turn * THREADS + thread_index) / RUNS_PER_LINE;
  }
  METAL_FUNC uint position(int turn) const thread {
    return (turn * THREADS + thread_index) % RUNS_PER_LINE * RUN;
  }

  METAL_FUNC void write_stage() const thread {
    UNROLL
    for (int turn = 0; turn < TURNS; ++turn) {
      threadgroup uint4* first = stage + (line(turn) * PITCH + position(turn)) / Dense::WIDTH;
      UNROLL
      for (int j = 0; j < RUN; j += Dense::WIDTH) {
        if (takes_part(turn)) {
          first[j / Dense::WIDTH] = dequantized_chunk(held[turn], j, levels);
        }
      }
    }
  }

  METAL_FUNC threadgroup const ELEMENT* staged_from(uint first) const thread {
    const uint offset = first * (Dense::LINES_RUN_ALONG_K ? PITCH : 1);
    return reinterpret_cast<threadgroup const ELEMENT*>(stage) + offset;
  }

  template <bool K_IN_COLUMNS>
  static METAL_FUNC void load_block(thread simdgroup_matrix<ELEMENT, 8, 8>& block,
                                    threadgroup const ELEMENT* staged, int along, int k) {
    Dense::template load_block<K_IN_COLUMNS>(block, staged, along, k);
  }
};

template <typename Dense, int THREADS>
struct PackedLoader {
  using Tile = PackedTile<Dense, THREADS>;

  CONSTANT bool ALONG_K = Dense::LINES_RUN_ALONG_K;

  Tile tile;
  Weight weight;
  uint k_stride;
  uint travelled;            // along k
  uint starts[Tile::TURNS];  // where k is 0

  // Past the edge it reads the last columns again, for sums that nobody stores.
  METAL_FUNC PackedLoader(Weight whole, Levels levels, BatchPosition batch, uint first_column,
                          threadgroup uint4* stage, uint thread_index) thread {
    constant GemmParams& params = *batch.params;
    tile.stage = stage;
    tile.levels = levels;
    tile.thread_index = thread_index;
    weight = whole;
    k_stride = ALONG_K ? 1 : params.b.row;
    travelled = 0;
    UNROLL
    for (int turn = 0; turn < Tile::TURNS; ++turn) {
      const uint column = ALONG_K ? min(first_column + tile.line(turn), params.n - 1)
                                  : min(first_column + tile.position(turn), params.n - Tile::RUN);
      starts[turn] = batch.offset(params.b) + column * (ALONG_K ? params.b.column : 1);
    }
  }

  // Past `depth_left` operand a holds zeros, so any weights of the same columns will do.
  template <bool PARTIAL>
  METAL_FUNC void fetch(uint depth_left) thread {
    UNROLL
    for (int turn = 0; turn < Tile::TURNS; ++turn) {
      const uint depth = ALONG_K ? tile.position(turn) : tile.line(turn);
      const bool exists = tile.takes_part(turn) && (!PARTIAL || depth < depth_left);
      tile.held[turn].read(weight, starts[turn] + (exists ? (travelled + depth) * k_stride : 0));
    }
    travelled += Dense::STEP;
  }
};
