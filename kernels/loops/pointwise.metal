// Runs a generated program that has no reduction. DEPTH is 2. A thread's pieces lie along the
// innermost axis if that is long, and otherwise down the next, so that lanes always read
// neighbours. Macros: KERNEL_NAME, THREADS, and the share's.
#include "loops/share.h"
#include "program.h"

template <int WIDTH>
struct Walk {
  using Own = Share<WIDTH, ACCESSES>;

  Own share;

  METAL_FUNC Walk(uint lane, uint2 slice_and_row, constant Access* accesses,
                  constant LoopParams& loop) thread {
    share.enter_row(slice_and_row.y, accesses, loop);
    const uint2 size = uint2(loop.sizes[0].value, loop.sizes[1].value);
    const uint2 step =
        loop.goes_down ? uint2(0, loop.slices.value) : uint2(loop.lanes.value * WIDTH, 0);
    UNROLL
    for (int piece = 0; piece < Own::PIECES; ++piece) {
      const uint2 at = uint2(lane * WIDTH, slice_and_row.x) + uint(piece) * step;
      share.is_there[piece] = at.x < size.x && at.y < size.y;
      share.places[piece][0] = min(at.x, size.x - WIDTH);
      share.places[piece][1] = min(at.y, size.y - 1);
    }
  }
};

KERNEL(THREADS)
void KERNEL_NAME(PROGRAM_BUFFERS, constant LoopParams& loop,
                 uint index [[thread_position_in_grid]]) {
  const uint2 lane_and_rest = split(index, loop.lanes);
  const uint2 slice_and_row = split(lane_and_rest.y, loop.slices);
  if (slice_and_row.y >= loop.rows) {
    return;
  }
  const Program program = {PROGRAM_OPERANDS};
  if (loop.in_quads) {
    Walk<4> walk(lane_and_rest.x, slice_and_row, operands.accesses, loop);
    program.run(walk);
  } else {
    Walk<1> walk(lane_and_rest.x, slice_and_row, operands.accesses, loop);
    program.run(walk);
  }
}
