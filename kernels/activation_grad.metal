// out = grad * f'(x) if ORDER is 1, grad * f''(x) if it is 2. The output is dense.
// Macros: KERNEL_NAME, ELEMENT, THREADS, ACTIVATION, ORDER.
#include "activations.h"
#include "strided.h"

struct ActivationGradParams {
  uint count;
  Axes grad;
  Axes x;
};

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* grad, device const ELEMENT* x, device ELEMENT* out,
                 constant ActivationGradParams& params, uint index [[thread_position_in_grid]]) {
  if (index >= params.count) {
    return;
  }
  const float upstream = float(grad[offset_of(index, params.grad)]);
  const float point = float(x[offset_of(index, params.x)]);
  out[index] = ELEMENT(ORDER == 1 ? ACTIVATION::backward(upstream, point)
                                  : upstream * ACTIVATION::curvature(point));
}
