// What every GEMM does with a finished sum: out = activation(sum + bias + residual).
// It comes in two steps, so that a kernel can start all of its loads before its first store.
// Macros: ELEMENT, RESULT, ACTIVATION, HAS_BIAS, BIAS_IS_ROW, HAS_RESIDUAL, KEEPS_PREACTIVATION.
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

  METAL_FUNC float add_operands(float sum, uint row, uint column) const thread {
    if (HAS_BIAS) {
      const uint row_offset = BIAS_IS_ROW ? 0 : row * params->bias.row;
      sum += float(bias[row_offset + column * params->bias.column]);
    }
    if (HAS_RESIDUAL) {
      sum += float(residual[row * params->residual.row + column * params->residual.column]);
    }
    return sum;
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
