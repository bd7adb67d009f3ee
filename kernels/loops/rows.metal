// Runs a generated program that reduces along rows. A row has a power of two of a simdgroup's
// lanes, or else a whole threadgroup. If it fits in one round of vec4s it is HELD in registers; any
// other is read again after each reduction. Sums are in a fixed order.
// Macros: KERNEL_NAME, THREADS, and the share's.
#include "loops/reducers.h"
#include "loops/share.h"
#include "program.h"

CONSTANT int SIMDGROUPS = THREADS / 32;

template <int WIDTH, bool HELD>
struct Walk {
  using Own = Share<WIDTH, ACCESSES>;
  CONSTANT bool READS_AGAIN = !HELD;

  Own share;
  constant LoopParams* loop;
  threadgroup float* exchange;
  uint lane;     // in the row
  bool has_row;  // spare threads stay for the shuffles

  METAL_FUNC Walk(uint2 lane_and_row, constant Access* accesses, constant LoopParams& params,
                  threadgroup float* scratch) thread {
    loop = &params;
    exchange = scratch;
    lane = lane_and_row.x;
    has_row = lane_and_row.y < params.rows;
    share.enter_row(min(lane_and_row.y, params.rows - 1), accesses, params);
  }

  METAL_FUNC uint rounds() const thread {
    return HELD ? 1 : loop->rounds;
  }

  METAL_FUNC void seek(uint round) thread {
    UNROLL
    for (int piece = 0; piece < Own::PIECES; ++piece) {
      const uint column = ((round * Own::PIECES + piece) * loop->lanes.value + lane) * WIDTH;
      share.template place<0>(piece, column, *loop);
      share.is_there[piece] = share.is_there[piece] && has_row;
    }
  }

  template <typename Reducer>
  METAL_FUNC void add(thread Reducer& reducer, thread const Items<float>& terms) const thread {
    reducer.template add<Own::PIECES, WIDTH>(terms.at, share.is_there);
  }

  // Every thread of the row gets the result. Each reduction has its own threadgroup memory, which
  // saves a second barrier.
  template <typename Operation>
  METAL_FUNC float across_row(float value, int reduction) const thread {
    const uint lanes = loop->lanes.value;
    UNROLL
    for (uint distance = 1; distance < 32; distance *= 2) {
      if (distance < lanes) {
        value = Operation::combine(value, simd_shuffle_xor(value, ushort(distance)));
      }
    }
    if (lanes <= 32) {
      return value;
    }
    threadgroup float* values = exchange + reduction * SIMDGROUPS;
    if (lane % 32 == 0) {
      values[lane / 32] = value;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const uint source = lane % SIMDGROUPS;
    value = source < lanes / 32 ? values[source] : Operation::identity();
    UNROLL
    for (uint distance = 1; distance < SIMDGROUPS; distance *= 2) {
      value = Operation::combine(value, simd_shuffle_xor(value, ushort(distance)));
    }
    return value;
  }

  template <typename Value, typename T>
  METAL_FUNC void write_once(Value value, device T* buffer, int access) const thread {
    if (lane == 0 && has_row) {
      buffer[share.starts[access]] = T(value);
    }
  }
};

KERNEL(THREADS)
void KERNEL_NAME(PROGRAM_BUFFERS, constant LoopParams& loop,
                 uint index [[thread_position_in_grid]]) {
  threadgroup float exchange[REDUCTIONS * SIMDGROUPS];

  const uint2 lane_and_row = split(index, loop.lanes);
  const Program program = {PROGRAM_OPERANDS};
  if (loop.in_vec4 && loop.rounds == 1) {
    Walk<4, true> walk(lane_and_row, program_params.accesses, loop, exchange);
    program.run(walk);
  } else if (loop.in_vec4) {
    Walk<4, false> walk(lane_and_row, program_params.accesses, loop, exchange);
    program.run(walk);
  } else {
    Walk<1, false> walk(lane_and_row, program_params.accesses, loop, exchange);
    program.run(walk);
  }
}
