// A GEMM or a convolution ends with out = program(sum). The generated program
// adds the bias and the residual, applies the activation, and does whatever else has been fused.
// It comes in two steps, so that a kernel can start all of its loads before its first store.
// Macros: RESULT, HAS_PROGRAM, and PAIRED_LOADS, which has a bit for each of the program's accesses
// whose neighbouring columns are adjacent and aligned.
// The includer gives its struct of strides the name EpilogueStrides.
#pragma once

#include "functions.h"

// Says where a generated program finds an operand. A negative `start` wraps around.
struct Access {
  uint start;
  EpilogueStrides strides;
};

#include "program.h"

// These are the buffers before a kernel's parameters, and the first arguments of Epilogue().
#if HAS_PROGRAM
// clang-format off
#define EPILOGUE_BUFFERS device RESULT* out, PROGRAM_BUFFERS
#define EPILOGUE_OPERANDS out, Program{PROGRAM_OPERANDS}
#else
#define EPILOGUE_BUFFERS device RESULT* out
#define EPILOGUE_OPERANDS out, Program()
// clang-format on
CONSTANT int ACCESSES = 1;

struct Program {
  template <typename Where>
  METAL_FUNC float run(float sum, Where) const thread {
    return sum;
  }
};
#endif

CONSTANT int ALONE = -1;

// A generated program sees one element of the output through this. HALF is 0 or 1 if the element is
// one of a pair that starts in an even column.
template <typename Layout, typename Row, int HALF>
struct Place {
  Layout layout;
  thread const uint* starts;  // of each access, in this threadgroup's matrix
  Row row;
  uint column;
  bool is_inside;  // if not, it stands in for one that is, and must write nothing

  // Unless an operand VARIES from row to row, the compiler can share all that follows from it. It
  // also merges the two halves' loads of one pair.
  template <int ACCESS, bool VARIES, typename T>
  METAL_FUNC T read(device const T* buffer, constant Access* accesses) const thread {
    constant EpilogueStrides& strides = accesses[ACCESS].strides;
    const uint line = starts[ACCESS] + (VARIES ? layout.offset(strides, row, 0) : 0);
    if (HALF == ALONE || ACCESS >= 31 || (PAIRED_LOADS >> (ACCESS % 31) & 1) == 0) {
      return buffer[line + column * strides.column];
    }
    const uint first = line + column - uint(HALF);
    const vec<T, 2> pair = *reinterpret_cast<device const vec<T, 2>*>(buffer + first);
    return HALF == 0 ? pair.x : pair.y;
  }

  template <int ACCESS, typename Value, typename T>
  METAL_FUNC void write(Value value, device T* buffer, constant Access* accesses) const thread {
    if (is_inside) {
      buffer[starts[ACCESS] + layout.offset(accesses[ACCESS].strides, row, column)] = T(value);
    }
  }
};

// The Layout knows the output's size, and the offset of each (row, column) under any strides.
template <typename Layout>
struct Epilogue {
  using Result = RESULT;
  using Pair = vec<RESULT, 2>;

  device RESULT* out;
  Program program;
  Layout layout;
  uint starts[ACCESSES];

  METAL_FUNC Epilogue(device RESULT* whole_out, Program generated, Layout where) thread {
    out = whole_out + where.out_start();
    program = generated;
    layout = where;
#if HAS_PROGRAM
    UNROLL
    for (int i = 0; i < ACCESSES; ++i) {
      constant Access& access = program.params->accesses[i];
      starts[i] = access.start + where.start(access.strides);
    }
#endif
  }

  template <int HALF = ALONE, typename Row>
  METAL_FUNC float apply(float sum, Row row, uint column, bool is_inside = true) const thread {
    const Place<Layout, Row, HALF> place = {layout, starts, row, column, is_inside};
    return program.run(sum, place);
  }

  // Takes two neighbours from an even column on.
  template <typename Row>
  METAL_FUNC float2 apply_to_pair(float2 sums, Row row, uint column) const thread {
    return float2(apply<0>(sums.x, row, column), apply<1>(sums.y, row, column + 1));
  }

  // Takes two neighbours that may lie outside the output.
  METAL_FUNC float2 apply_on_edge(float2 sums, uint row, uint column) const thread {
    const uint2 last = layout.size() - 1;
    const bool has_row = row <= last.y;
    row = min(row, last.y);
    return float2(apply(sums.x, row, min(column, last.x), has_row && column <= last.x),
                  apply(sums.y, row, min(column + 1, last.x), has_row && column < last.x));
  }

  template <typename Row>
  METAL_FUNC void store(float value, Row row, uint column) const thread {
    out[layout.in_out(row, column)] = RESULT(value);
  }

  // Does both steps at once.
  template <typename Row>
  METAL_FUNC void finish(float sum, Row row, uint column) const thread {
    store(apply(sum, row, column), row, column);
  }

  METAL_FUNC void store_pair(float2 values, uint row, uint column) const thread {
    device RESULT* target = out + layout.in_out(row, column);
    if (layout.pairs_are_aligned()) {
      *reinterpret_cast<device Pair*>(target) = Pair(RESULT(values.x), RESULT(values.y));
    } else {
      target[0] = RESULT(values.x);
      target[layout.column_stride()] = RESULT(values.y);
    }
  }
};
