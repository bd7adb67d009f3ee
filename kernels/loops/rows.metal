// Runs a generated program that reduces along rows. A row has a power of two of a simdgroup's
// lanes, or else a whole threadgroup. If it fits in one round of vectors it is HELD in registers;
// any other is read again after each reduction. Sums are in a fixed order. A program may also have
// COLUMN_SUMS, as a norm's backward has for its weight. The same threads then take one slice of the
// rows, a row at a time, and a second kernel adds up the slices. Macros: KERNEL_NAME, COLUMN_SUMS,
// THREADS, and the share's.
#include "loops/reducers.h"
#include "loops/share.h"
#include "program.h"

CONSTANT int SIMDGROUPS = THREADS / 32;
CONSTANT int EXCHANGED = REDUCTIONS * SIMDGROUPS;

template <int WIDTH, bool HELD>
struct Walk {
  using Own = Share<WIDTH, ACCESSES>;
  CONSTANT bool READS_AGAIN = !HELD;

  Own share;
  constant LoopParams* loop;
  threadgroup float* exchange;
  uint lane;  // in the row
  uint slice;
  uint row;
  bool has_row;  // spare threads stay for the shuffles
  Items<float> sums[COLUMN_SUMS > 0 ? COLUMN_SUMS : 1];

  METAL_FUNC Walk(uint2 lane_and_slice, constant LoopParams& params) thread {
    loop = &params;
    lane = lane_and_slice.x;
    slice = lane_and_slice.y;
  }

  // `scratch` has two halves, which rows use in turn to save a barrier between them.
  METAL_FUNC void run(thread const Program& program, threadgroup float* scratch) thread {
    const uint slices = COLUMN_SUMS > 0 ? loop->slices.value : loop->rows;
    uint turn = 0;
    do {
      row = turn * slices + slice;
      has_row = slice < slices && row < loop->rows;
      exchange = scratch + turn % 2 * EXCHANGED;
      share.enter_row(min(row, loop->rows - 1), program.params->accesses, *loop);
      program.run(*this);
    } while (COLUMN_SUMS > 0 && ++turn * slices < loop->rows);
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

  // The sums of a row that is HELD stay in registers until the slice's last row. Others are in
  // memory. The access's limit is the stride of its slices.
  METAL_FUNC void add_to_columns(thread const Items<float>& terms, int which, device float* buffer,
                                 int access) thread {
    device float* own = buffer + slice * share.accesses[access].limit;
    const bool is_first = row == slice;
    UNROLL
    for (int i = 0; i < Own::OWN_ITEMS; ++i) {
      const bool is_in_memory = !HELD && !is_first && share.is_there[i / WIDTH];
      const float before = is_in_memory ? own[share.position(access, i)] : 0.0f;
      sums[which].at[i] = terms.at[i] + (HELD && !is_first ? sums[which].at[i] : before);
    }
    if (!HELD || row + loop->slices.value >= loop->rows) {
      share.write(sums[which], own, access);
    }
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
  threadgroup float scratch[(COLUMN_SUMS > 0 ? 2 : 1) * EXCHANGED];

  const uint2 lane_and_slice = split(index, loop.lanes);
  const Program program = {PROGRAM_OPERANDS};
  if (loop.in_vectors && loop.rounds == 1) {
    Walk<VECTOR, true> walk(lane_and_slice, loop);
    walk.run(program, scratch);
  } else if (loop.in_vectors) {
    Walk<VECTOR, false> walk(lane_and_slice, loop);
    walk.run(program, scratch);
  } else {
    Walk<1, false> walk(lane_and_slice, loop);
    walk.run(program, scratch);
  }
}
