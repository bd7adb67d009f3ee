// Multiplies a few rows, perhaps after a norm, by up to three weights of one format.
// Each weight has its own threadgroups and its own output, as Q, K and V do. But with GATED there
// are two, each with half of a threadgroup, and the output is ACTIVATION(first) * second.
// Macros: those, PRODUCTS, KERNEL_NAME, the core's, the norm's, and the epilogue's if there is one
// output.
#include "gemm/output.h"
#include "projections/normalized_rows.h"
#include "quantized/gemv_core.h"

CONSTANT int MOST_PRODUCTS = 3;
CONSTANT int THREADS = 32 * SIMDGROUPS * (GATED ? 2 : 1);
CONSTANT int TILE = TILE_M * TILE_N;

struct Product {
  GemmParams gemm;
  uint first_group;   // of those that work on it
  uint skipped_rows;  // of its weight and its bias, which may hold another product's too
  uint has_bias;
};

struct ProjectionParams {
  uint eps_bits;
  Product products[MOST_PRODUCTS];
};

// A buffer that is absent is bound to the input, and never read.
#define PRODUCT_BUFFERS(n) WEIGHT_BUFFERS(n), device const ELEMENT* bias##n

// Returns one output of a product, from its simdgroups' sums.
METAL_FUNC float total_of(threadgroup const float* sums, constant Product& product,
                          device const ELEMENT* bias, uint column) {
  float total = product.has_bias ? float(bias[product.skipped_rows + column]) : 0.0f;
  UNROLL
  for (int share = 0; share < SIMDGROUPS; ++share) {
    total += sums[share * TILE];
  }
  return total;
}

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* input, device const GAIN* gain, device const GAIN* shift,
                 PRODUCT_BUFFERS(0),
#if PRODUCTS > 1
                 PRODUCT_BUFFERS(1),
#endif
#if PRODUCTS > 2
                 PRODUCT_BUFFERS(2), device RESULT* out2,
#endif
#if PRODUCTS > 1 && !GATED
                 device RESULT* out1,
#endif
                 EPILOGUE_BUFFERS, constant ProjectionParams& params,
                 uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float shared_sums[THREADS / 32 * TILE];
  threadgroup float statistics[NormalizedRows<THREADS>::SHARED_FLOATS];
  threadgroup float levels[2 * LEVELS];

  const uint side = GATED ? simdgroup_index / SIMDGROUPS : 0;
  uint which = 0;
  Weight weight = {WEIGHT_OPERANDS(0)};
  device const ELEMENT* bias = bias0;
#if GATED
  if (side == 1) {
    which = 1;
    weight = Weight{WEIGHT_OPERANDS(1)};
  }
#elif PRODUCTS > 1
  if (group.x >= params.products[1].first_group) {
    which = 1;
    weight = Weight{WEIGHT_OPERANDS(1)};
    bias = bias1;
    out = out1;
  }
#endif
#if PRODUCTS > 2
  if (group.x >= params.products[2].first_group) {
    which = 2;
    weight = Weight{WEIGHT_OPERANDS(2)};
    bias = bias2;
    out = out2;
  }
#endif
  constant Product& product = params.products[which];
  const uint2 origin = uint2((group.x - product.first_group) * TILE_N, group.y * TILE_M);
  const BatchPosition batch(product.gemm, group.z);
  const uint depth = product.gemm.k;
  const uint thread_index = 32 * simdgroup_index + lane;
  const float eps = as_type<float>(params.eps_bits);

  stage_levels(weight, levels + side * LEVELS, thread_index % (32 * SIMDGROUPS));
  GemvCore core(simdgroup_index % SIMDGROUPS, lane);
  NormalizedRows<THREADS> inputs(input, gain, shift, batch, origin.y);
  GemvCore::Weights weights(weight, batch, origin.x + core.first_column(), 1, product.skipped_rows);

  if (CENTERED) {
    inputs.measure(depth, eps, statistics, thread_index);
  }
  core.multiply(inputs, weights, levels + side * LEVELS, depth);
  if (NORMALIZED && !CENTERED) {
    inputs.measure(depth, eps, statistics, thread_index);
    UNROLL
    for (int i = 0; i < TILE_M * GemvCore::COLUMNS; ++i) {
      core.sums[i % TILE_M][i / TILE_M] *= inputs.factors[i % TILE_M];
    }
  }
  core.publish(shared_sums + side * SIMDGROUPS * TILE);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const GemmEpilogue epilogue(EPILOGUE_OPERANDS, layout_of(batch));
  for (uint index = thread_index; index < TILE; index += THREADS) {
    const uint2 at = origin + uint2(index % TILE_N, index / TILE_N);
    if (at.x < product.gemm.n && at.y < product.gemm.m) {
      float total = total_of(shared_sums + index, params.products[which - side], bias, at.x);
#if GATED
      threadgroup const float* of_second = shared_sums + SIMDGROUPS * TILE + index;
      total = ACTIVATION(total) * total_of(of_second, params.products[1], bias1, at.x);
#endif
      epilogue.finish(total, at.y, at.x);
    }
  }
}
