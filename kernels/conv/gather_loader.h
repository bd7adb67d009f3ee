// Reads a matrix whose elements are scattered over an image into a StagedTile. It walks along k by
// carrying digits, so its loop divides nothing, whatever the number of channels.
#pragma once

#include "conv/window.h"
#include "gemm/staged_tile.h"

// `Along` is the axis of k. If PADDED, what lies outside the source reads as zero.
template <typename Tile, typename Along, bool PADDED>
struct GatherLoader {
  using T = typename Tile::Element;
  using Chunk = typename Tile::Chunk;

  // So a thread's chunks share either their place along k, or their outer one.
  static_assert(Tile::THREADS_KEEP_THEIR_POSITION, "the threads must cover whole lines");
  CONSTANT int OUTERS = Tile::LINES_RUN_ALONG_K ? Tile::TURNS : 1;
  CONSTANT int DEPTHS = Tile::LINES_RUN_ALONG_K ? 1 : Tile::TURNS;

  Tile tile;
  device const T* source;
  Window window;
  uint3 outer_places[OUTERS];  // for the caller to fill
  uint3 depth_digits[DEPTHS];
  uint3 step;

  METAL_FUNC GatherLoader(device const T* operand, Window where, uint first_k,
                          threadgroup Chunk* storage, uint thread_index) thread {
    tile.attach(storage, thread_index);
    source = operand;
    window = where;
    step = Along::counter(window).digits(Tile::STEP);
    UNROLL
    for (int i = 0; i < DEPTHS; ++i) {
      depth_digits[i] = Along::counter(window).digits(first_k + tile.depth(i));
    }
  }

  // Reads the next tile into registers. A PARTIAL one holds zeros past `depth_left`.
  template <bool PARTIAL>
  METAL_FUNC void fetch(uint depth_left) thread {
    const uint2 size = uint2(window.params->across.source_size, window.params->down.source_size);
    UNROLL
    for (int i = 0; i < DEPTHS; ++i) {
      const uint3 depth_place = Along::place(window, depth_digits[i]);
      const bool exists = !PARTIAL || tile.depth(i) < depth_left;
      depth_digits[i] = Along::counter(window).add(depth_digits[i], step);
      UNROLL
      for (int j = 0; j < OUTERS; ++j) {
        const uint3 place = depth_place + outer_places[j];
        const bool is_inside = !PADDED || (place.x < size.x && place.y < size.y);
        tile.read(i + j, source, place.z, exists && is_inside);
      }
    }
  }
};
