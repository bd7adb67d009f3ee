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
  METAL_FUNC void read_pairs(thread float2*, Where) const thread {}

  template <typename Where>
  METAL_FUNC float run(float sum, Where) const thread {
    return sum;
  }
};
#endif

CONSTANT int ALONE = -1;

METAL_FUNC bool is_paired(int access) {
  return access < 31 && (PAIRED_LOADS >> (access % 31) & 1) != 0;
}

template <typename Layout>
METAL_FUNC uint start_of(constant Access& access, Layout layout) {
  return access.start + layout.start(access.strides);
}

// A generated program sees one element of the output through this. HALF is 0 or 1 if the element is
// one of a pair that starts in an even column.
template <typename Layout, typename Row, int HALF>
struct Place {
  Layout layout;
  thread const uint* starts;   // of each access, in this threadgroup's matrix
  thread const float2* pairs;  // what each paired access has loaded for both halves
  Row row;
  uint column;
  bool is_inside;  // if not, it stands in for one that is, and must write nothing

  template <int ACCESS>
  METAL_FUNC uint start(constant Access* accesses) const thread {
    return Layout::KEEPS_STARTS ? starts[ACCESS] : start_of(accesses[ACCESS], layout);
  }

  // Unless an operand VARIES from row to row, the compiler can share all that follows from it.
  template <int ACCESS, bool VARIES>
  METAL_FUNC uint line(constant Access* accesses) const thread {
    return start<ACCESS>(accesses) + (VARIES ? layout.offset(accesses[ACCESS].strides, row, 0) : 0);
  }

  template <int ACCESS, bool VARIES, typename T>
  METAL_FUNC float2 read_pair(device const T* buffer, constant Access* accesses) const thread {
    if (!is_paired(ACCESS)) {
      return float2(0.0f);
    }
    const uint first = line<ACCESS, VARIES>(accesses) + column;
    const vec<T, 2> pair = *reinterpret_cast<device const vec<T, 2>*>(buffer + first);
    return float2(float(pair.x), float(pair.y));
  }

  template <typename Kind, int ACCESS, bool VARIES, typename T>
  METAL_FUNC Kind read(device const T* buffer, constant Access* accesses) const thread {
    if (HALF != ALONE && is_paired(ACCESS)) {
      return Kind(HALF == 0 ? pairs[ACCESS].x : pairs[ACCESS].y);
    }
    return Kind(buffer[line<ACCESS, VARIES>(accesses) + column * accesses[ACCESS].strides.column]);
  }

  template <int ACCESS, typename Value, typename T>
  METAL_FUNC void write(Value value, device T* buffer, constant Access* accesses) const thread {
    if (is_inside) {
      const uint offset = layout.offset(accesses[ACCESS].strides, row, column);
      buffer[start<ACCESS>(accesses) + offset] = T(value);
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
      starts[i] = start_of(program.params->accesses[i], where);
    }
#endif
  }

  template <typename Row>
  METAL_FUNC float apply(float sum, Row row, uint column, bool is_inside = true) const thread {
    const Place<Layout, Row, ALONE> place = {layout, starts, nullptr, row, column, is_inside};
    return program.run(sum, place);
  }

  // Takes two neighbours from an even column on.
  template <typename Row>
  METAL_FUNC float2 apply_to_pair(float2 sums, Row row, uint column) const thread {
    float2 pairs[ACCESSES];
    const Place<Layout, Row, 0> first = {layout, starts, pairs, row, column, true};
    const Place<Layout, Row, 1> second = {layout, starts, pairs, row, column + 1, true};
    program.read_pairs(pairs, first);
    return float2(program.run(sums.x, first), program.run(sums.y, second));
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
