// Copies a batch of column-major matrices into dense row-major ones. A tile goes
// through threadgroup memory, so that both the reads and the writes are of whole lines.
// Macros: KERNEL_NAME, ELEMENT, SIDE, THREADS.
#include "divisor.h"
#include "strided.h"

struct TransposeParams {
  uint rows;
  uint columns;
  uint column_stride;
  Divisor tiles_across;
  Divisor tiles_down;
  Axes batch;
};

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* source, device ELEMENT* out,
                 constant TransposeParams& params, uint group [[threadgroup_position_in_grid]],
                 uint thread_index [[thread_index_in_threadgroup]]) {
  threadgroup ELEMENT tile[SIDE][SIDE + 1];
  const uint3 first =
      counter_over(params.tiles_across, params.tiles_down, 0).digits(group) * uint3(SIDE, SIDE, 1);
  const uint columns = params.columns - first.x;
  const uint rows = params.rows - first.y;
  const uint lane = thread_index % SIDE;
  source += offset_of(first.z, params.batch) + first.x * params.column_stride + first.y;
  out += (first.z * params.rows + first.y) * params.columns + first.x;

  UNROLL
  for (uint turn = 0; turn < SIDE; turn += THREADS / SIDE) {
    const uint column = turn + thread_index / SIDE;
    if (lane < rows && column < columns) {
      tile[lane][column] = source[column * params.column_stride + lane];
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL
  for (uint turn = 0; turn < SIDE; turn += THREADS / SIDE) {
    const uint row = turn + thread_index / SIDE;
    if (row < rows && lane < columns) {
      out[row * params.columns + lane] = tile[row][lane];
    }
  }
}
