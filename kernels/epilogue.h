// What every product does with a finished sum: out = activation(program(sum + bias + residual)).
// It comes in two steps, so that a kernel can start all of its loads before its first store.
// Macros: ELEMENT, RESULT, ACTIVATION, HAS_BIAS, BIAS_IS_ROW, HAS_RESIDUAL, ADDENDS_IN_PAIRS,
// KEEPS_PREACTIVATION, HAS_PROGRAM.
// The includer gives its struct of strides the name EpilogueStrides.
#pragma once

#include "activations.h"

#if HAS_PROGRAM
#include "functions.h"
#endif

// Where a generated program finds an operand. `start` may wrap around, as a negative one does.
struct Access {
  uint start;
  EpilogueStrides strides;
};

#include "program.h"

// Buffers must not overlap, so an operand that is absent takes no slot at all.
#if KEEPS_PREACTIVATION
#define PREACTIVATION_OR(present, absent) present
#else
#define PREACTIVATION_OR(present, absent) absent
#endif

#if HAS_BIAS
#define BIAS_OR(present, absent) present
#else
#define BIAS_OR(present, absent) absent
#endif

#if HAS_RESIDUAL
#define RESIDUAL_OR(present, absent) present
#else
#define RESIDUAL_OR(present, absent) absent
#endif

#if HAS_PROGRAM
#define WITH_PROGRAM(...) , __VA_ARGS__
#else
#define WITH_PROGRAM(...)
#endif

// clang-format off
#define COMMA ,

// The buffers before a kernel's parameters,
#define EPILOGUE_BUFFERS                                   \
  device RESULT* out                                       \
  PREACTIVATION_OR(COMMA device RESULT* preactivation, )   \
  BIAS_OR(COMMA device const ELEMENT* bias, )              \
  RESIDUAL_OR(COMMA device const ELEMENT* residual, )      \
  WITH_PROGRAM(PROGRAM_BUFFERS)

// and the same as the first arguments of Epilogue().
#define EPILOGUE_OPERANDS                    \
  out,                                       \
  PREACTIVATION_OR(preactivation, nullptr),  \
  BIAS_OR(bias, nullptr),                    \
  RESIDUAL_OR(residual, nullptr)             \
  WITH_PROGRAM(Program{PROGRAM_OPERANDS})
// clang-format on

// One element of the output, as a generated program sees it.
template <typename Layout, typename Row>
struct Place {
  Layout layout;
  Row row;
  uint column;
  bool is_inside;  // if not, it stands in for one that is, and must write nothing

  // Unless an operand VARIES from row to row, the compiler can share all that follows from it.
  template <bool VARIES>
  METAL_FUNC uint offset(constant Access& access) const thread {
    const uint start = access.start + layout.start(access.strides);
    return start +
           (VARIES ? layout.offset(access.strides, row, column) : column * access.strides.column);
  }

  template <typename Value, typename T>
  METAL_FUNC void write(Value value, device T* buffer, constant Access& access) const thread {
    if (is_inside) {
      buffer[offset<true>(access)] = T(value);
    }
  }
};

// The Layout knows the output's size, and the offset of each (row, column) in each operand.
template <typename Layout>
struct Epilogue {
  using Result = RESULT;
  using Pair = vec<RESULT, 2>;

  device RESULT* out;
  device RESULT* preactivation;
  device const ELEMENT* bias;
  device const ELEMENT* residual;
  Layout layout;
#if HAS_PROGRAM
  Program program;
#endif

  METAL_FUNC Epilogue(device RESULT* whole_out, device RESULT* whole_preactivation,
                      device const ELEMENT* whole_bias,
                      device const ELEMENT* whole_residual WITH_PROGRAM(Program generated),
                      Layout where) thread {
    out = whole_out + where.out_start();
    preactivation = KEEPS_PREACTIVATION ? whole_preactivation + where.out_start() : nullptr;
    bias = HAS_BIAS ? whole_bias + where.bias_start() : nullptr;
    residual = HAS_RESIDUAL ? whole_residual + where.residual_start() : nullptr;
    layout = where;
#if HAS_PROGRAM
    program = generated;
#endif
  }

  template <typename Row>
  METAL_FUNC float add_operands(float sum, Row row, uint column,
                                bool is_inside = true) const thread {
    if (HAS_BIAS) {
      sum += float(bias[layout.in_bias(row, column)]);
    }
    if (HAS_RESIDUAL) {
      sum += float(residual[layout.in_residual(row, column)]);
    }
    return through_program(sum, row, column, is_inside);
  }

  // For two neighbours from an even column on.
  template <typename Row>
  METAL_FUNC float2 add_to_pair(float2 sums, Row row, uint column) const thread {
    if (!ADDENDS_IN_PAIRS) {
      return float2(add_operands(sums.x, row, column), add_operands(sums.y, row, column + 1));
    }
    if (HAS_BIAS) {
      sums += read_pair(bias + layout.in_bias(row, column));
    }
    if (HAS_RESIDUAL) {
      sums += read_pair(residual + layout.in_residual(row, column));
    }
    return float2(through_program(sums.x, row, column, true),
                  through_program(sums.y, row, column + 1, true));
  }

  // The same, for neighbours that may lie outside the output.
  METAL_FUNC float2 add_on_edge(float2 sums, uint row, uint column) const thread {
    const uint2 last = layout.size() - 1;
    const bool has_row = row <= last.y;
    row = min(row, last.y);
    return float2(add_operands(sums.x, row, min(column, last.x), has_row && column <= last.x),
                  add_operands(sums.y, row, min(column + 1, last.x), has_row && column < last.x));
  }

  METAL_FUNC Result activate(float value) const thread {
    return Result(ACTIVATION::apply(value));
  }

  METAL_FUNC bool keeps_preactivation() const thread {
    return KEEPS_PREACTIVATION;
  }

  template <typename Row>
  METAL_FUNC void store(float value, Row row, uint column) const thread {
    const uint offset = layout.in_out(row, column);
    if (KEEPS_PREACTIVATION) {
      preactivation[offset] = RESULT(value);
    }
    out[offset] = activate(value);
  }

  // Both steps at once.
  template <typename Row>
  METAL_FUNC void finish(float sum, Row row, uint column) const thread {
    store(add_operands(sum, row, column), row, column);
  }

  METAL_FUNC void store_pair(float2 values, uint row, uint column) const thread {
    const uint offset = layout.in_out(row, column);
    if (KEEPS_PREACTIVATION) {
      write_pair(preactivation + offset, values.x, values.y);
    }
    write_pair(out + offset, ACTIVATION::apply(values.x), ACTIVATION::apply(values.y));
  }

 private:
  template <typename Row>
  METAL_FUNC float through_program(float sum, Row row, uint column, bool is_inside) const thread {
#if HAS_PROGRAM
    const Place<Layout, Row> place = {layout, row, column, is_inside};
    sum = program.run(sum, place);
#endif
    return sum;
  }

  static METAL_FUNC float2 read_pair(device const ELEMENT* source) {
    const vec<ELEMENT, 2> pair = *reinterpret_cast<device const vec<ELEMENT, 2>*>(source);
    return float2(float(pair.x), float(pair.y));
  }

  METAL_FUNC void write_pair(device RESULT* target, float first, float second) const thread {
    if (layout.pairs_are_aligned()) {
      *reinterpret_cast<device Pair*>(target) = Pair(RESULT(first), RESULT(second));
    } else {
      target[0] = RESULT(first);
      target[layout.column_stride()] = RESULT(second);
    }
  }
};
