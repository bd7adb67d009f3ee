// The gradient of pooling. Each pixel of the input gathers from the windows that cover it, so there
// are no atomics.
// Macros: KERNEL_NAME, and the window's.
#include "pool/window.h"

// Returns the windows whose span holds this position, as (first, end).
METAL_FUNC uint2 windows_over(uint position, constant Axis& axis) {
  const uint padded = position + axis.padding;
  const uint span = (axis.window - 1) * axis.dilation.value + 1;
  const uint first = padded < span ? 0 : split(padded - span, axis.stride).y + 1;
  return uint2(first, min(split(padded, axis.stride).y + 1, axis.pooled));
}

// Returns (remainder, tap). With a remainder, the position lies between two taps.
METAL_FUNC uint2 tap_at(uint position, uint window, constant Axis& axis) {
  return split(uint(int(position) - start_of(window, axis)), axis.dilation);
}

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* grad,
#if IS_MAX
                 device const uchar* taps,
#endif
                 device ELEMENT* out, constant PoolParams& params,
                 uint index [[thread_position_in_grid]]) {
  if (index >= params.threads) {
    return;
  }
  const Pixel pixel = pixel_of(index, params);
  const uint2 rows = windows_over(pixel.row, params.down);
  const uint2 columns = windows_over(pixel.column, params.across);
  float4 sums = float4(0.0f);
  for (uint y = rows.x; y < rows.y; ++y) {
    for (uint x = columns.x; x < columns.y; ++x) {
      const float4 values = float4(load(grad + pixel.offset(params.source, y, x)));
#if IS_MAX
      const uint2 i = tap_at(pixel.row, y, params.down);
      const uint2 j = tap_at(pixel.column, x, params.across);
      const uchar4 winners = load(taps + pixel.offset(params.taps, y, x));
      UNROLL
      for (int k = 0; k < WIDTH; ++k) {
        const bool has_won = i.x + j.x == 0 && uint(winners[k]) == i.y * params.across.window + j.y;
        sums[k] += has_won ? values[k] : 0.0f;
      }
#else
      sums += values / divisor_of(y, x, params);
#endif
    }
  }
  store(vec<ELEMENT, 4>(sums), out + index * WIDTH);
}
