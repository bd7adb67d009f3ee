// Reads unaligned lines into a StagedTile in chunks. An offset for each element, as TileLoader
// would keep, makes an M1 spill.
#pragma once

#include "gemm/packed_chunk.h"
#include "gemm/staged_tile.h"

template <typename Tile>
struct PackedTileLoader {
  using T = typename Tile::Element;

  CONSTANT bool ALONG_K = Tile::LINES_RUN_ALONG_K;

  Tile tile;
  device const T* source;
  uint step;
  uint outer_left;
  uint offsets[Tile::TURNS];

  METAL_FUNC PackedTileLoader(device const T* operand, uint outer_stride, uint k_stride,
                              uint outer_start, uint outer_size, threadgroup uint4* storage,
                              uint thread_index) thread {
    tile.attach(storage, thread_index);
    source = operand;
    step = Tile::STEP * k_stride;
    outer_left = outer_size - outer_start;
    UNROLL
    for (int turn = 0; turn < Tile::TURNS; ++turn) {
      const uint outer = tile.outer(turn, outer_start, outer_size);
      offsets[turn] = outer * outer_stride + tile.depth(turn) * k_stride;
    }
  }

  template <bool PARTIAL>
  METAL_FUNC void fetch(uint depth_left) thread {
    UNROLL
    for (int turn = 0; turn < Tile::TURNS; ++turn) {
      device const T* first = source + offsets[turn];
      tile.held[turn] = uint4(0u);
      if (tile.takes_part(turn) && PARTIAL && ALONG_K) {
        tile.held[turn] = packed_chunk_before(first, tile.depth(turn), depth_left);
      } else if (tile.takes_part(turn) && (!PARTIAL || tile.depth(turn) < depth_left)) {
        tile.held[turn] = packed_chunk_at(first);
      }
    }
    if (!ALONG_K && outer_left < Tile::LINE_LENGTH) {
      UNROLL
      for (int turn = 0; turn < Tile::TURNS; ++turn) {
        tile.held[turn] = shifted<T>(tile.held[turn], overhang<T>(tile.position(turn), outer_left));
      }
    }
    source += step;
  }
};
