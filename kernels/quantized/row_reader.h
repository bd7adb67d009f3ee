// Reads a run from each of a thread's rows of the weight, straight into registers.
#pragma once

#include "gemm/params.h"
#include "quantized/decoder.h"

template <int ROWS, int LENGTH>
struct RowReader {
  Weight weight;
  uint starts[ROWS];
  Decoder<LENGTH> runs[ROWS];

  // It takes every `spacing`-th row. Past the edge it reads the last one again, for sums that
  // nobody stores.
  METAL_FUNC RowReader(Weight whole, BatchPosition batch, uint first_row, uint spacing,
                       uint skipped_rows = 0) thread {
    weight = whole;
    const uint start = batch.offset(batch.params->b) + skipped_rows * batch.params->b.column;
    UNROLL
    for (int i = 0; i < ROWS; ++i) {
      const uint row = min(first_row + i * spacing, batch.params->n - 1);
      starts[i] = start + row * batch.params->b.column;
    }
  }

  METAL_FUNC void fetch(uint k) thread {
    UNROLL
    for (int i = 0; i < ROWS; ++i) {
      runs[i].read(weight, starts[i] + k);
    }
  }
};
