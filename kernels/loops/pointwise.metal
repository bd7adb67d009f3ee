// Runs a generated program that has no reduction. A thread does one round.
// Macros: KERNEL_NAME, THREADS, and the share's.
#include "loops/share.h"
#include "program.h"

template <int WIDTH>
struct Walk {
  using Own = Share<WIDTH, ACCESSES>;

  Own share;

  METAL_FUNC Walk(uint2 lane_and_row, constant Access* accesses, constant LoopParams& loop) thread {
    share.enter_row(lane_and_row.y, accesses, loop);
    UNROLL
    for (int piece = 0; piece < Own::PIECES; ++piece) {
      const uint column = (piece * loop.lanes.value + lane_and_row.x) * WIDTH;
      share.template place<0>(piece, column, loop);
      share.is_there[piece] = column < loop.length;
    }
  }
};

KERNEL(THREADS)
void KERNEL_NAME(PROGRAM_BUFFERS, constant LoopParams& loop,
                 uint index [[thread_position_in_grid]]) {
  const uint2 lane_and_row = split(index, loop.lanes);
  if (lane_and_row.y >= loop.rows) {
    return;
  }
  const Program program = {PROGRAM_OPERANDS};
  if (loop.in_quads) {
    Walk<4> walk(lane_and_row, operands.accesses, loop);
    program.run(walk);
  } else {
    Walk<1> walk(lane_and_row, operands.accesses, loop);
    program.run(walk);
  }
}
