// Max or average pooling. The first of equal values wins, and a NaN wins over all.
// Macros: KERNEL_NAME, and the window's.
#include "functions.h"
#include "pool/window.h"

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* input, device ELEMENT* out,
#if IS_MAX
                 device uchar* taps,
#endif
                 constant PoolParams& params, uint index [[thread_position_in_grid]]) {
  if (index >= params.threads) {
    return;
  }
  const Pixel pixel = pixel_of(index, params);
  float4 found = float4(IS_MAX ? -INFINITY : 0.0f);
  uchar4 winners = uchar4(0);
  bool is_first = true;
  for (uint i = 0; i < params.down.window; ++i) {
    const uint y = uint(start_of(pixel.row, params.down)) + i * params.down.dilation.value;
    for (uint j = 0; y < params.down.size && j < params.across.window; ++j) {
      const uint x = uint(start_of(pixel.column, params.across)) + j * params.across.dilation.value;
      if (x >= params.across.size) {
        continue;
      }
      const float4 values = float4(load(input + pixel.offset(params.source, y, x)));
      UNROLL
      for (int k = 0; k < WIDTH; ++k) {
        if (!IS_MAX) {
          found[k] += values[k];
        } else if (is_first || values[k] > found[k] || is_nan(values[k])) {
          found[k] = values[k];
          winners[k] = uchar(i * params.across.window + j);
        }
      }
      is_first = false;
    }
  }
#if IS_MAX
  store(winners, taps + index * WIDTH);
#else
  found /= divisor_of(pixel.row, pixel.column, params);
#endif
  store(vec<ELEMENT, 4>(found), out + index * WIDTH);
}
