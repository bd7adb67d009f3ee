// Reads a matrix of any strides into a StagedTile, a step of k at a time.
#pragma once

#include "gemm/staged_tile.h"

template <typename Tile>
struct TileLoader {
  using T = typename Tile::Element;
  using Chunk = typename Tile::Chunk;

  Tile tile;
  device const T* source;
  uint step;
  uint offsets[Tile::TURNS];

  METAL_FUNC TileLoader(device const T* operand, uint outer_stride, uint k_stride, uint outer_start,
                        uint outer_size, threadgroup Chunk* storage, uint thread_index) thread {
    tile.attach(storage, thread_index);
    source = operand;
    step = Tile::STEP * k_stride;
    UNROLL
    for (int turn = 0; turn < Tile::TURNS; ++turn) {
      const uint outer = tile.outer(turn, outer_start, outer_size);
      offsets[turn] = outer * outer_stride + tile.depth(turn) * k_stride;
    }
  }

  // Reads the next tile into registers. A PARTIAL one holds zeros past `depth_left`.
  template <bool PARTIAL>
  METAL_FUNC void fetch(uint depth_left) thread {
    UNROLL
    for (int turn = 0; turn < Tile::TURNS; ++turn) {
      tile.read(turn, source, offsets[turn], !PARTIAL || tile.depth(turn) < depth_left);
    }
    source += step;
  }
};
