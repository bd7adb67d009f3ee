// Makes a simdgroup matrix from the two elements that each lane owns.
#pragma once

#include "gemm/fragments.h"

template <typename T>
METAL_FUNC simdgroup_matrix<T, 8, 8> fragment_of(T first, T second) {
  simdgroup_matrix<T, 8, 8> matrix;
  matrix.thread_elements()[0] = first;
  matrix.thread_elements()[1] = second;
  return matrix;
}
