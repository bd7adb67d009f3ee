// What every GEMM does with a finished sum: out = activation(sum + bias + residual).
// It comes in two steps, so that a kernel can start all of its loads before its first store.
// Macros: ELEMENT, RESULT, ACTIVATION, HAS_BIAS, BIAS_IS_ROW, HAS_RESIDUAL, ADDENDS_IN_PAIRS,
// KEEPS_PREACTIVATION.
#pragma once

#include "activations.h"
#include "gemm/params.h"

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

// clang-format off
#define COMMA ,

// The last buffers of a GEMM kernel,
#define EPILOGUE_BUFFERS                                   \
  device RESULT* out,                                      \
  PREACTIVATION_OR(device RESULT* preactivation COMMA, )   \
  BIAS_OR(device const ELEMENT* bias COMMA, )              \
  RESIDUAL_OR(device const ELEMENT* residual COMMA, )      \
  constant GemmParams& params

// and the same as the first arguments of Epilogue().
#define EPILOGUE_OPERANDS                    \
  out,                                       \
  PREACTIVATION_OR(preactivation, nullptr),  \
  BIAS_OR(bias, nullptr),                    \
  RESIDUAL_OR(residual, nullptr),            \
  params
// clang-format on

struct Epilogue {
  using Result = RESULT;
  using Pair = vec<RESULT, 2>;

  device RESULT* out;
  device RESULT* preactivation;
  device const ELEMENT* bias;
  device const ELEMENT* residual;
  constant GemmParams* params;

  METAL_FUNC Epilogue(device RESULT* out_batch, device RESULT* preactivation_batch,
                      device const ELEMENT* bias_batch, device const ELEMENT* residual_batch,
                      constant GemmParams& gemm, BatchPosition position) thread {
    out = out_batch + position.offset(gemm.out);
    preactivation = KEEPS_PREACTIVATION ? preactivation_batch + position.offset(gemm.out) : nullptr;
    bias = HAS_BIAS ? bias_batch + position.offset(gemm.bias) : nullptr;
    residual = HAS_RESIDUAL ? residual_batch + position.offset(gemm.residual) : nullptr;
    params = &gemm;
  }

  METAL_FUNC device const ELEMENT* bias_at(uint row, uint column) const thread {
    return bias +
           ((BIAS_IS_ROW ? 0 : row * params->bias.row) + column_offset(column, params->bias));
  }

  METAL_FUNC device const ELEMENT* residual_at(uint row, uint column) const thread {
    return residual + (row * params->residual.row + column_offset(column, params->residual));
  }

  static METAL_FUNC uint column_offset(uint column, constant MatrixStrides& strides) {
    return ADDENDS_IN_PAIRS ? column : column * strides.column;
  }

  METAL_FUNC float add_operands(float sum, uint row, uint column) const thread {
    if (HAS_BIAS) {
      sum += float(*bias_at(row, column));
    }
    if (HAS_RESIDUAL) {
      sum += float(*residual_at(row, column));
    }
    return sum;
  }

  // For two neighbours from an even column on. ON_EDGE, they may lie outside the output.
  template <bool ON_EDGE>
  METAL_FUNC float2 add_to_pair(float2 sums, uint row, uint column) const thread {
    if (ON_EDGE || !ADDENDS_IN_PAIRS) {
      const uint2 columns = uint2(column, column + 1);
      const uint2 inside = ON_EDGE ? min(columns, uint2(params->n - 1)) : columns;
      row = ON_EDGE ? min(row, params->m - 1) : row;
      return float2(add_operands(sums.x, row, inside.x), add_operands(sums.y, row, inside.y));
    }
    if (HAS_BIAS) {
      sums += read_pair(bias_at(row, column));
    }
    if (HAS_RESIDUAL) {
      sums += read_pair(residual_at(row, column));
    }
    return sums;
  }

  static METAL_FUNC float2 read_pair(device const ELEMENT* source) {
    const vec<ELEMENT, 2> pair = *reinterpret_cast<device const vec<ELEMENT, 2>*>(source);
    return float2(float(pair.x), float(pair.y));
  }

  METAL_FUNC Result activate(float value) const thread {
    return Result(ACTIVATION::apply(value));
  }

  METAL_FUNC bool keeps_preactivation() const thread {
    return KEEPS_PREACTIVATION;
  }

  METAL_FUNC uint pitch() const thread {
    return params->out.row;
  }

  METAL_FUNC void store(float value, uint row, uint column) const thread {
    const uint offset = row * pitch() + column;
    if (KEEPS_PREACTIVATION) {
      preactivation[offset] = RESULT(value);
    }
    out[offset] = activate(value);
  }

  // Both steps at once.
  METAL_FUNC void finish(float sum, uint row, uint column) const thread {
    store(add_operands(sum, row, column), row, column);
  }

  // Outputs are fresh and dense, so an even n aligns every pair that starts in an even column.
  METAL_FUNC bool pairs_are_aligned() const thread {
    return params->n % 2 == 0;
  }

  METAL_FUNC void store_pair(float2 values, uint row, uint column) const thread {
    const uint offset = row * pitch() + column;
    if (KEEPS_PREACTIVATION) {
      write_pair(preactivation + offset, values.x, values.y);
    }
    write_pair(out + offset, ACTIVATION::apply(values.x), ACTIVATION::apply(values.y));
  }

  METAL_FUNC void write_pair(device RESULT* target, float first, float second) const thread {
    if (pairs_are_aligned()) {
      *reinterpret_cast<device Pair*>(target) = Pair(RESULT(first), RESULT(second));
    } else {
      target[0] = RESULT(first);
      target[1] = RESULT(second);
    }
  }
};
