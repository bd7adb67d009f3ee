// The gradients of both of LoRA's weights in one launch. Each is scale * narrow.T @ wide: of the
// hidden gradient and the input for `down`, and of `hidden` and the output's gradient for `up`.
// A threadgroup sums one tile over all the rows, so the order is fixed. The operands are dense.
// Macros: KERNEL_NAME, INPUT, GRAD, WEIGHT, INNER, and WHOLE_CHUNKS for both wide operands.
#include "low_rank/thin_product.h"

CONSTANT int COLUMNS = 32;

struct Side {
  uint columns;
  uint along_rank;  // these two are the result's strides
  uint along_columns;
};

struct WeightGradParams {
  uint rows;
  uint rank;
  uint scale_bits;
  Side down;
  Side up;
};

using Product = ThinProduct<COLUMNS, 4>;

template <typename T>
METAL_FUNC void sum_tile(device const INNER* narrow, device const T* wide, device WEIGHT* result,
                         constant Side& side, constant WeightGradParams& params, uint2 origin,
                         threadgroup float* shared, uint simdgroup_index, uint lane) {
  Product::LoaderA<INNER, false> a(narrow, 1, params.rank, origin.y + owned_by(lane).y, params.rank,
                                   8);
  Product::LoaderB<T, false, WHOLE_CHUNKS> b(
      wide, 1, side.columns, origin.x + Sums<COLUMNS>::first_column(lane), side.columns);
  Product::run(a, b, params.rows, shared, simdgroup_index, lane);

  for (uint index = 32 * simdgroup_index + lane; index < ROWS * COLUMNS; index += THREADS) {
    const uint2 at = origin + uint2(index % COLUMNS, index / COLUMNS);
    if (at.x < side.columns && at.y < params.rank) {
      const float sum = Product::total(shared, index) * as_type<float>(params.scale_bits);
      result[at.y * side.along_rank + at.x * side.along_columns] = WEIGHT(sum);
    }
  }
}

KERNEL(THREADS)
void KERNEL_NAME(device const INPUT* input, device const INNER* hidden_grad,
                 device const GRAD* out_grad, device const INNER* hidden, device WEIGHT* down_grad,
                 device WEIGHT* up_grad, constant WeightGradParams& params,
                 uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float shared[Product::SHARED_FLOATS];

  const uint tiles_of_down = (params.down.columns + COLUMNS - 1) / COLUMNS;
  if (group.x < tiles_of_down) {
    const uint2 origin = uint2(group.x * COLUMNS, group.y * ROWS);
    sum_tile(hidden_grad, input, down_grad, params.down, params, origin, shared, simdgroup_index,
             lane);
  } else {
    const uint2 origin = uint2((group.x - tiles_of_down) * COLUMNS, group.y * ROWS);
    sum_tile(hidden, out_grad, up_grad, params.up, params, origin, shared, simdgroup_index, lane);
  }
}
