// Reads one thread's patch of an operand straight into registers. It suits kernels that use each
// weight so few times that staging would not pay.
#pragma once

#include "gemm/chunk.h"

// The patch is OUTER x DEPTH, where "outer" is m for operand a and n for operand b.
// VECTORIZED promises that every line is aligned, has unit stride and holds whole chunks.
template <typename T, int OUTER, int DEPTH, bool K_CONTIGUOUS, bool VECTORIZED>
struct PatchLoader {
  // A patch that is narrower than a chunk takes its elements one by one.
  CONSTANT bool IN_CHUNKS = VECTORIZED && (K_CONTIGUOUS ? DEPTH : OUTER) * sizeof(T) % 16 == 0;
  using Chunks = ChunkOf<T, IN_CHUNKS>;
  using Chunk = typename Chunks::type;

  CONSTANT int WIDTH = sizeof(Chunk) / sizeof(T);
  CONSTANT int CHUNK_OUTER = K_CONTIGUOUS ? 1 : WIDTH;
  CONSTANT int CHUNK_DEPTH = K_CONTIGUOUS ? WIDTH : 1;

  device const T* lines[OUTER / CHUNK_OUTER];
  uint k_stride;
  Chunk held[OUTER / CHUNK_OUTER][DEPTH / CHUNK_DEPTH];

  // The patch takes every `spacing`-th outer position from `outer_start` on.
  METAL_FUNC PatchLoader(device const T* operand, uint outer_stride, uint stride_along_k,
                         uint outer_start, uint outer_size, uint spacing = 1) thread {
    k_stride = VECTORIZED && K_CONTIGUOUS ? 1 : stride_along_k;
    // Past the edge it reads the last line again, for sums that nobody stores.
    UNROLL
    for (int i = 0; i < OUTER / CHUNK_OUTER; ++i) {
      const uint outer = outer_start + i * CHUNK_OUTER * spacing;
      lines[i] = operand + min(outer, outer_size - CHUNK_OUTER) * outer_stride;
    }
  }

  // Reads the patch that starts at `k`. A PARTIAL one holds zeros from `end` on.
  template <bool PARTIAL>
  METAL_FUNC void fetch(uint k, uint end) thread {
    UNROLL
    for (int j = 0; j < DEPTH / CHUNK_DEPTH; ++j) {
      const uint at = k + j * CHUNK_DEPTH;
      UNROLL
      for (int i = 0; i < OUTER / CHUNK_OUTER; ++i) {
        held[i][j] = Chunk(0);
        if (!PARTIAL || at < end) {
          held[i][j] = *reinterpret_cast<device const Chunk*>(lines[i] + at * k_stride);
        }
      }
    }
  }

  METAL_FUNC T at(int outer, int k) const thread {
    const int within = K_CONTIGUOUS ? k % WIDTH : outer % WIDTH;
    return Chunks::element(held[outer / CHUNK_OUTER][k / CHUNK_DEPTH], within);
  }
};
