// Is a PatchLoader for unaligned lines, which it reads in chunks.
#pragma once

#include "gemm/packed_chunk.h"
#include "gemm/patch_loader.h"

template <typename T, int OUTER, int DEPTH, bool K_CONTIGUOUS>
struct PackedPatchLoader {
  using Patch = PatchLoader<T, OUTER, DEPTH, K_CONTIGUOUS, true>;

  Patch patch;
  uint outer_left;

  METAL_FUNC PackedPatchLoader(device const T* operand, uint outer_stride, uint stride_along_k,
                               uint outer_start, uint outer_size, uint spacing = 1) thread
      : patch(operand, outer_stride, stride_along_k, outer_start, outer_size, spacing) {
    outer_left = outer_size - min(outer_start, outer_size);
  }

  template <bool PARTIAL>
  METAL_FUNC void fetch(uint k, uint end) thread {
    UNROLL
    for (int i = 0; i < LINES * TURNS; ++i) {
      const uint at = k + i / LINES * Patch::CHUNK_DEPTH;
      device const T* first = patch.lines[i % LINES] + at * patch.k_stride;
      thread uint4& held = patch.held[i % LINES][i / LINES];
      held = uint4(0u);
      if (PARTIAL && K_CONTIGUOUS) {
        held = packed_chunk_before(first, at, end);
      } else if (!PARTIAL || at < end) {
        held = packed_chunk_at(first);
      }
    }
    if (!K_CONTIGUOUS && outer_left < OUTER) {
      UNROLL
      for (int i = 0; i < LINES * TURNS; ++i) {
        thread uint4& held = patch.held[i % LINES][i / LINES];
        held = shifted<T>(held, overhang<T>(i % LINES * Patch::WIDTH, outer_left));
      }
    }
  }

  METAL_FUNC T at(int outer, int k) const thread {
    return patch.at(outer, k);
  }

 private:
  CONSTANT int LINES = OUTER / Patch::CHUNK_OUTER;
  CONSTANT int TURNS = DEPTH / Patch::CHUNK_DEPTH;
};

// Picks the loader. A patch that is narrower than a chunk takes its elements one by one.
template <typename T, int OUTER, int DEPTH, bool K_CONTIGUOUS, bool VECTORIZED, bool PACKED>
using AnyPatchLoader =
    conditional_t<(PACKED && (K_CONTIGUOUS ? DEPTH : OUTER) * sizeof(T) % 16 == 0),
                  PackedPatchLoader<T, OUTER, DEPTH, K_CONTIGUOUS>,
                  PatchLoader<T, OUTER, DEPTH, K_CONTIGUOUS, VECTORIZED>>;
