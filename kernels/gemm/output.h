// Tells a GEMM's epilogue where its operands are.
#pragma once

#include "gemm/params.h"

using EpilogueStrides = MatrixStrides;

#include "epilogue.h"

struct MatrixLayout {
  CONSTANT bool KEEPS_STARTS = true;  // each takes a division for every batch axis

  constant GemmParams* params;
  uint position;  // in the batch

  METAL_FUNC uint2 size() const thread {
    return uint2(params->n, params->m);
  }

  METAL_FUNC uint out_start() const thread {
    return start(params->out);
  }

  METAL_FUNC uint in_out(uint row, uint column) const thread {
    return row * pitch() + column;
  }

  METAL_FUNC uint pitch() const thread {
    return params->out.row;
  }
  METAL_FUNC uint column_stride() const thread {
    return 1;
  }

  // Outputs are fresh and dense, so an even n aligns every pair that starts in an even column.
  METAL_FUNC bool pairs_are_aligned() const thread {
    return params->n % 2 == 0;
  }

  METAL_FUNC uint start(constant MatrixStrides& strides) const thread {
    return BatchPosition(*params, position).offset(strides);
  }

  static METAL_FUNC uint offset(constant MatrixStrides& strides, uint row, uint column) {
    return row * strides.row + column * strides.column;
  }
};

using GemmEpilogue = Epilogue<MatrixLayout>;

METAL_FUNC MatrixLayout layout_of(BatchPosition batch) {
  const MatrixLayout layout = {batch.params, batch.index};
  return layout;
}
