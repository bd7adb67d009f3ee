// This is the kernel of a loop whose threads are numbered by lane, then by slice, and then by row.
// The includer has defined Walk.
#pragma once

KERNEL(THREADS)
void KERNEL_NAME(PROGRAM_BUFFERS, constant LoopParams& loop,
                 uint index [[thread_position_in_grid]]) {
  const uint2 lane_and_rest = split(index, loop.lanes);
  const uint2 slice_and_row = split(lane_and_rest.y, loop.slices);
  if (slice_and_row.y >= loop.rows) {
    return;
  }
  const Program program = {PROGRAM_OPERANDS};
  if (loop.in_vectors) {
    Walk<VECTOR> walk(lane_and_rest.x, slice_and_row, program_params.accesses, loop);
    program.run(walk);
  } else {
    Walk<1> walk(lane_and_rest.x, slice_and_row, program_params.accesses, loop);
    program.run(walk);
  }
}
