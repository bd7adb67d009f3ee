// Moves one operand's tile from registers to threadgroup memory. A loader fills the registers.
#pragma once

#include "gemm/chunk.h"
#include "gemm/fragments.h"

// The tile is OUTER x DEPTH, where "outer" is m for operand a and n for operand b. It keeps the
// operand's own order, as lines that run along k if K_CONTIGUOUS and along the outer axis if not.
// PADDING elements after each line spread the lines over the memory's banks.
// If VECTORIZED, a thread holds chunks of 16 bytes, and read() needs every line to be aligned, to
// have unit stride and to hold whole chunks.
template <typename T, int OUTER, int DEPTH, int PADDING, int THREADS, bool K_CONTIGUOUS,
          bool VECTORIZED>
struct StagedTile {
  using Element = T;
  using Chunk = typename ChunkOf<T, VECTORIZED>::type;

  CONSTANT bool LINES_RUN_ALONG_K = K_CONTIGUOUS;
  CONSTANT int STEP = DEPTH;
  CONSTANT int WIDTH = sizeof(Chunk) / sizeof(T);
  CONSTANT int LINES = K_CONTIGUOUS ? OUTER : DEPTH;
  CONSTANT int LINE_LENGTH = K_CONTIGUOUS ? DEPTH : OUTER;
  CONSTANT int PITCH = LINE_LENGTH + PADDING;
  CONSTANT int STAGE_CHUNKS = LINES * PITCH / WIDTH;

  CONSTANT int CHUNKS_PER_LINE = LINE_LENGTH / WIDTH;
  CONSTANT int CHUNKS = LINES * CHUNKS_PER_LINE;
  CONSTANT int TURNS = (CHUNKS + THREADS - 1) / THREADS;
  CONSTANT bool THREADS_KEEP_THEIR_POSITION = THREADS % CHUNKS_PER_LINE == 0;

  threadgroup Chunk* stage;
  uint thread_index;
  Chunk held[TURNS];

  METAL_FUNC void attach(threadgroup Chunk* storage, uint index) thread {
    stage = storage;
    thread_index = VECTORIZED ? index / 32 * 32 + place_among_lanes(index % 32) : index;
  }

  // Says whether this thread has a chunk in this turn, and where in the tile.
  METAL_FUNC bool takes_part(int turn) const thread {
    return CHUNKS % THREADS == 0 || chunk(turn) < CHUNKS;
  }
  METAL_FUNC uint position(int turn) const thread {
    return chunk(turn) % CHUNKS_PER_LINE * WIDTH;
  }
  METAL_FUNC uint depth(int turn) const thread {
    return K_CONTIGUOUS ? position(turn) : line(turn);
  }

  // A tile that hangs over the edge reads the last line again, for sums that nobody stores.
  // So the loop over k needs no check on m or n.
  METAL_FUNC uint outer(int turn, uint start, uint size) const thread {
    return K_CONTIGUOUS ? min(start + line(turn), size - 1)
                        : min(start + position(turn), size - WIDTH);
  }

  METAL_FUNC void read(int turn, device const T* source, uint offset, bool exists) thread {
    held[turn] = Chunk(0);
    if (takes_part(turn) && exists) {
      held[turn] = *reinterpret_cast<device const Chunk*>(source + offset);
    }
  }

  METAL_FUNC void write_stage() const thread {
    UNROLL
    for (int turn = 0; turn < TURNS; ++turn) {
      if (takes_part(turn)) {
        stage[(line(turn) * PITCH + position(turn)) / WIDTH] = held[turn];
      }
    }
  }

  // Returns the staged tile from this outer position on.
  METAL_FUNC threadgroup const T* staged_from(uint first) const thread {
    return reinterpret_cast<threadgroup const T*>(stage) + first * (K_CONTIGUOUS ? PITCH : 1);
  }

  // Loads the 8 x 8 block at (along, k) from `staged`, with k along its columns or along its rows.
  template <bool K_IN_COLUMNS>
  static METAL_FUNC void load_block(thread simdgroup_matrix<T, 8, 8>& block,
                                    threadgroup const T* staged, int along, int k) {
    const int offset = K_CONTIGUOUS ? along * PITCH + k : k * PITCH + along;
    simdgroup_load(block, staged + offset, PITCH, ulong2(0, 0), K_IN_COLUMNS != K_CONTIGUOUS);
  }

 private:
  // A simdgroup takes 32 neighbouring chunks, in an order in which the lanes of two neighbouring
  // fragment rows cover every bank once. That is a fifth faster on NVIDIA.
  static METAL_FUNC uint place_among_lanes(uint lane) {
    constexpr uint SKEW = PADDING == 0 ? 64 : PADDING * sizeof(T);  // in bytes, from line to line
    constexpr uint APART = LINE_LENGTH * sizeof(T) == 64 ? 64 / SKEW : 1;
    const uint2 owned = owned_by(lane);
    const uint pair = owned.y / 2;
    const uint run = pair / APART * 2 * APART + owned.y % 2 * APART + pair % APART;
    return 4 * run + owned.x / 2;
  }

  METAL_FUNC uint chunk(int turn) const thread {
    return turn * THREADS + thread_index;
  }
  METAL_FUNC uint line(int turn) const thread {
    return chunk(turn) / CHUNKS_PER_LINE;
  }
};

// Replaces both staged tiles with those that the threads hold.
template <typename TileA, typename TileB>
METAL_FUNC void restage(thread const TileA& a, thread const TileB& b) {
  threadgroup_barrier(mem_flags::mem_threadgroup);  // all have read the last ones
  a.write_stage();
  b.write_stage();
  threadgroup_barrier(mem_flags::mem_threadgroup);  // all have written these
}
