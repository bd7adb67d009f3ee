// Moves one operand of a GEMM, a tile at a time: device memory, registers, threadgroup memory.
#pragma once

#include "gemm/chunk.h"
#include "gemm/fragments.h"

// The tile is OUTER x DEPTH, where "outer" is m for operand a and n for operand b. It keeps the
// operand's own order, as lines that run along k if K_CONTIGUOUS and along the outer axis if not.
// PADDING elements after each line spread the lines over the memory's banks.
// VECTORIZED promises that every line is aligned, has unit stride and holds whole chunks.
template <typename T, int OUTER, int DEPTH, int PADDING, int THREADS, bool K_CONTIGUOUS,
          bool VECTORIZED>
struct TileLoader {
  using Chunk = typename ChunkOf<T, VECTORIZED>::type;

  CONSTANT int WIDTH = sizeof(Chunk) / sizeof(T);
  CONSTANT int LINES = K_CONTIGUOUS ? OUTER : DEPTH;
  CONSTANT int LINE_LENGTH = K_CONTIGUOUS ? DEPTH : OUTER;
  CONSTANT int PITCH = LINE_LENGTH + PADDING;
  CONSTANT int STAGE_CHUNKS = LINES * PITCH / WIDTH;

  CONSTANT int CHUNKS_PER_LINE = LINE_LENGTH / WIDTH;
  CONSTANT int CHUNKS = LINES * CHUNKS_PER_LINE;
  CONSTANT int TURNS = (CHUNKS + THREADS - 1) / THREADS;

  device const T* source;
  threadgroup Chunk* stage;
  uint step;
  uint thread_index;
  uint offsets[TURNS];
  Chunk held[TURNS];

  METAL_FUNC TileLoader(device const T* operand, uint outer_stride, uint k_stride, uint outer_start,
                        uint outer_size, threadgroup Chunk* storage, uint index) thread {
    source = operand;
    stage = storage;
    step = DEPTH * k_stride;
    thread_index = VECTORIZED ? index / 32 * 32 + place_among_lanes(index % 32) : index;

    // A tile that hangs over the edge reads the last line again, for sums that nobody stores.
    // So the loop over k needs no check on m or n.
    const uint last_outer = outer_size - (K_CONTIGUOUS ? 1 : WIDTH);
    UNROLL
    for (int turn = 0; turn < TURNS; ++turn) {
      const uint outer = outer_start + (K_CONTIGUOUS ? line(turn) : position(turn));
      offsets[turn] = min(outer, last_outer) * outer_stride + depth(turn) * k_stride;
    }
  }

  // Reads the next tile into registers. A PARTIAL one holds zeros past `depth_left`.
  template <bool PARTIAL>
  METAL_FUNC void fetch(uint depth_left) thread {
    UNROLL
    for (int turn = 0; turn < TURNS; ++turn) {
      held[turn] = Chunk(0);
      if (takes_part(turn) && (!PARTIAL || depth(turn) < depth_left)) {
        held[turn] = *reinterpret_cast<device const Chunk*>(source + offsets[turn]);
      }
    }
    source += step;
  }

  METAL_FUNC void write_stage() const thread {
    UNROLL
    for (int turn = 0; turn < TURNS; ++turn) {
      if (takes_part(turn)) {
        stage[(line(turn) * PITCH + position(turn)) / WIDTH] = held[turn];
      }
    }
  }

  // The staged tile from this outer position on.
  METAL_FUNC threadgroup const T* staged_from(uint outer) const thread {
    return reinterpret_cast<threadgroup const T*>(stage) + outer * (K_CONTIGUOUS ? PITCH : 1);
  }

  // The 8 x 8 block at (outer, k) from `staged`, with k along its columns or along its rows.
  template <bool K_IN_COLUMNS>
  static METAL_FUNC void load_block(thread simdgroup_matrix<T, 8, 8>& block,
                                    threadgroup const T* staged, int outer, int k) {
    const int offset = K_CONTIGUOUS ? outer * PITCH + k : k * PITCH + outer;
    simdgroup_load(block, staged + offset, PITCH, ulong2(0, 0), K_IN_COLUMNS != K_CONTIGUOUS);
  }

 private:
  // A simdgroup takes 32 neighbouring chunks, in an order in which the lanes of two neighbouring
  // fragment rows cover every bank once. NVIDIA serves those eight together: it gains a fifth.
  static METAL_FUNC uint place_among_lanes(uint lane) {
    constexpr uint APART = LINE_LENGTH * sizeof(T) == 64 ? 64 / (PADDING * sizeof(T)) : 1;
    const uint2 owned = owned_by(lane);
    const uint pair = owned.y / 2;
    const uint run = pair / APART * 2 * APART + owned.y % 2 * APART + pair % APART;
    return 4 * run + owned.x / 2;
  }

  METAL_FUNC uint chunk(int turn) const thread {
    return turn * THREADS + thread_index;
  }
  METAL_FUNC bool takes_part(int turn) const thread {
    return CHUNKS % THREADS == 0 || chunk(turn) < CHUNKS;
  }
  METAL_FUNC uint line(int turn) const thread {
    return chunk(turn) / CHUNKS_PER_LINE;
  }
  METAL_FUNC uint position(int turn) const thread {
    return chunk(turn) % CHUNKS_PER_LINE * WIDTH;
  }
  METAL_FUNC uint depth(int turn) const thread {
    return K_CONTIGUOUS ? position(turn) : line(turn);
  }
};
