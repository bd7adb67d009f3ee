// Sets up one threadgroup's share of an implicit GEMM, and its two loaders, for either core.
// A block is a tile of the output, and a slice is a range of k.
// Macros: TILE_M, TILE_N.
#pragma once

#include "conv/gather_loader.h"
#include "conv/output.h"
#include "gemm/tile_loader.h"

template <typename TileA, typename TileB>
struct ImplicitGemm {
  using T = typename TileA::Element;
  using ChunkA = typename TileA::Chunk;
  using ChunkB = typename TileB::Chunk;
  using LoaderA = GatherLoader<TileA, Depth, true>;

  Window window;
  uint2 origin;  // the tile's (column, row)
  uint2 size;
  uint first_k;
  uint depth;

  METAL_FUNC ImplicitGemm(constant ConvParams& params, uint3 group) thread {
    window = window_at(params, group.yz);
    origin = split(group.x, params.blocks_across) * uint2(TILE_N, TILE_M);
    size = layout_of(window).size();
    const uint k = Depth::counter(window).count();
    first_k = min(window.slice * params.slice_depth, k);
    depth = min(k - first_k, params.slice_depth);
  }

  // The grid is sized for the largest phase.
  METAL_FUNC bool is_idle() const thread {
    return origin.y >= size.y;
  }

  METAL_FUNC LoaderA loader_a(device const T* source, threadgroup ChunkA* stage,
                              uint thread_index) const thread {
    source += window.group * window.params->source.group;
    LoaderA loader(source, window, first_k, stage, thread_index);
    UNROLL
    for (int i = 0; i < LoaderA::OUTERS; ++i) {
      const uint row = loader.tile.outer(i, origin.y, size.y);
      loader.outer_places[i] = Rows::place(window, Rows::counter(window).digits(row));
    }
    return loader;
  }

#if TRANSPOSED
  using LoaderB = GatherLoader<TileB, WeightTaps, false>;

  METAL_FUNC LoaderB loader_b(device const T* weight, threadgroup ChunkB* stage,
                              uint thread_index) const thread {
    constant OperandStrides& strides = window.params->other;
    LoaderB loader(weight + window.group * strides.group, window, first_k, stage, thread_index);
    UNROLL
    for (int i = 0; i < LoaderB::OUTERS; ++i) {
      loader.outer_places[i] = uint3(0, 0, loader.tile.outer(i, origin.x, size.x) * strides.outer);
    }
    return loader;
  }
#else
  using LoaderB = TileLoader<TileB>;

  // The planner has made sure that it is a plain matrix.
  METAL_FUNC LoaderB loader_b(device const T* other, threadgroup ChunkB* stage,
                              uint thread_index) const thread {
    constant OperandStrides& strides = window.params->other;
    other += window.group * strides.group + first_k * strides.channel;
    return LoaderB(other, strides.outer, strides.channel, origin.x, size.x, stage, thread_index);
  }
#endif
};
