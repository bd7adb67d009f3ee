// Runs a generated program that has no reduction. DEPTH is 2. A thread's pieces lie along the
// innermost axis if that is long, and otherwise down the next, so that lanes always read
// neighbours. Macros: KERNEL_NAME, THREADS, and the share's.
#include "loops/share.h"
#include "program.h"

template <int WIDTH>
struct Walk {
  using Own = Share<WIDTH, ACCESSES, true>;

  Own share;

  METAL_FUNC Walk(uint lane, uint2 slice_and_row, constant Access* accesses,
                  constant LoopParams& loop) thread {
    share.enter_row(slice_and_row.y, accesses, loop);
    const uint2 first = uint2(lane * WIDTH, slice_and_row.x);
    const uint axis = loop.goes_down;
    const uint step = axis == 0 ? loop.lanes.value * WIDTH : loop.slices.value;
    UNROLL
    for (int access = 0; access < ACCESSES; ++access) {
      constant uint* strides = accesses[access].strides;
      share.starts[access] += first.x * strides[0] + first.y * strides[1];
      share.steps[access] = step * strides[axis];
    }
    // A piece past the end lies on the first one.
    const uint left = loop.sizes[axis].value - (axis == 0 ? first.x : first.y);
    UNROLL
    for (int piece = 0; piece < Own::PIECES; ++piece) {
      share.is_there[piece] = piece == 0 || piece * step < left;
      share.places[piece][0] = share.is_there[piece] ? piece : 0;
    }
  }
};

#include "loops/by_slices.h"
