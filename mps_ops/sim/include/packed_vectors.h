// Metal's packed vectors, as a format of storage: they are aligned only as their elements are.
#pragma once

#include "vectors.h"

#ifndef MSL_READ_PACKED  // a backend may have a faster way
#define MSL_READ_PACKED(Whole, lanes)
#endif

namespace metal {

template <typename T, int N>
struct packed_vec {
  T msl_lanes[N];

  packed_vec() = default;
  MSL_COPIES_ACROSS_SPACES(packed_vec)

  METAL_FUNC packed_vec(vec<T, N> whole) {
    MSL_UNROLL
    for (int i = 0; i < N; ++i) {
      msl_lanes[i] = whole[i];
    }
  }

  using Whole = vec<T, N>;
  MSL_METHOD(operator Whole, unpacked(self.msl_lanes), )
  MSL_METHOD(auto& operator[], self.msl_lanes[lane], int lane)

 private:
  template <typename Qualified>
  static METAL_FUNC Whole unpacked(Qualified* lanes) {
    MSL_READ_PACKED(Whole, lanes)
    MSL_EACH_LANE(T, lanes[i])
  }
};

}  // namespace metal

#define MSL_PACKED_VECTORS(T)                    \
  using packed_##T##2 = metal::packed_vec<T, 2>; \
  using packed_##T##3 = metal::packed_vec<T, 3>; \
  using packed_##T##4 = metal::packed_vec<T, 4>;
MSL_PACKED_VECTORS(char)
MSL_PACKED_VECTORS(uchar)
MSL_PACKED_VECTORS(short)
MSL_PACKED_VECTORS(ushort)
MSL_PACKED_VECTORS(int)
MSL_PACKED_VECTORS(uint)
MSL_PACKED_VECTORS(half)
MSL_PACKED_VECTORS(bfloat)
MSL_PACKED_VECTORS(float)
#undef MSL_PACKED_VECTORS
