// Makes a dense copy of a strided tensor.
// Macros: KERNEL_NAME, ELEMENT, THREADS.
#include "strided.h"

struct CopyParams {
  uint count;
  Axes source;
};

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* source, device ELEMENT* out, constant CopyParams& params,
                 uint index [[thread_position_in_grid]]) {
  if (index < params.count) {
    out[index] = source[offset_of(index, params.source)];
  }
}
