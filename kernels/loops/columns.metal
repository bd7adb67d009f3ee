// Runs a generated program that reduces across rows, as a bias's gradient does. The innermost axis
// is kept, and the next DEPTH - 1 hold the terms. A thread takes a few columns and one slice of the
// terms, and writes its own result; a second kernel adds the slices, without atomics.
// Macros: KERNEL_NAME, THREADS, and the share's.
#include "loops/reducers.h"
#include "loops/share.h"
#include "program.h"

template <int WIDTH>
struct Walk {
  using Own = Share<WIDTH, ACCESSES>;
  CONSTANT int PIECES = Own::PIECES;
  CONSTANT int COLUMNS = WIDTH;

  Own share;
  constant LoopParams* loop;
  uint column;
  uint slice;

  METAL_FUNC Walk(uint lane, uint2 slice_and_row, constant Access* accesses,
                  constant LoopParams& params) thread {
    loop = &params;
    column = lane * WIDTH;
    slice = slice_and_row.x;
    share.enter_row(slice_and_row.y, accesses, params);
  }

  METAL_FUNC uint rounds() const thread {
    return loop->rounds;
  }

  // Slices interleave, so that neighbouring threads read neighbours even if there is one column.
  METAL_FUNC void seek(uint round) thread {
    UNROLL
    for (int piece = 0; piece < PIECES; ++piece) {
      const uint term = (round * PIECES + piece) * loop->slices.value + slice;
      share.places[piece][0] = column;
      share.template place<1>(piece, term, *loop);
    }
  }

  template <typename Reducer>
  METAL_FUNC void add(thread Reducer* reducers, thread const Items<float>& items) const thread {
    UNROLL
    for (int i = 0; i < WIDTH; ++i) {
      float terms[PIECES];
      UNROLL
      for (int piece = 0; piece < PIECES; ++piece) {
        terms[piece] = items.at[piece * WIDTH + i];
      }
      reducers[i].template add<PIECES, 1>(terms, share.is_there);
    }
  }

  // A result has no axes of terms. Its first such stride is that of its slices.
  template <typename Reducer>
  METAL_FUNC void write_slice(thread const Reducer* reducers, device float* buffer,
                              int access) const thread {
    float values[WIDTH];
    UNROLL
    for (int i = 0; i < WIDTH; ++i) {
      values[i] = reducers[i].value;
    }
    constant uint* strides = share.accesses[access].strides;
    share.write_piece(values,
                      buffer + (share.starts[access] + column * strides[0] + slice * strides[1]));
  }
};

#include "loops/by_slices.h"
