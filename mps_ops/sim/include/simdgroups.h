// Barriers, simdgroup functions and simdgroup matrices.
#pragma once

#include "maths.h"

#define MSL_SITE msl::Site site = msl::Site::here()

namespace msl {

// Specification 6.10.2: no bool, no bfloat, nothing of 64 bits.
template <typename T>
concept SimdValue = OneOf<Element<T>, char, int8_t, uchar, short, ushort, int, uint, half, float>;

// Where this lane's first element lies in memory. Its second is in the next column.
template <typename T>
METAL_FUNC T* first_element(T* matrix, ulong pitch, ulong2 origin, bool transposed) {
  const uint row = fragment_row(lane());
  const uint column = fragment_column(lane());
  matrix += origin.y * pitch + origin.x;
  return matrix + (transposed ? column * pitch + row : row * pitch + column);
}

}  // namespace msl

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };

METAL_FUNC constexpr mem_flags operator|(mem_flags a, mem_flags b) {
  return mem_flags(int(a) | int(b));
}

METAL_FUNC void threadgroup_barrier(mem_flags flags, MSL_SITE) {
  msl::wait_for_threadgroup(int(flags) & int(mem_flags::mem_threadgroup), site);
}

METAL_FUNC void simdgroup_barrier(mem_flags flags, MSL_SITE) {
  msl::wait_for_simdgroup(int(flags) & int(mem_flags::mem_threadgroup), site);
}

struct simd_vote {
  using vote_t = ulong;
  vote_t lanes;

  METAL_FUNC constexpr explicit operator vote_t() const {
    return lanes;
  }
};

METAL_FUNC simd_vote simd_ballot(bool vote, MSL_SITE) {
  return {msl::ballot(vote, site)};
}

METAL_FUNC simd_vote simd_active_threads_mask(MSL_SITE) {
  return simd_ballot(true, site);
}

METAL_FUNC bool simd_any(bool vote, MSL_SITE) {
  return msl::ballot(vote, site) != 0;
}

METAL_FUNC bool simd_all(bool vote, MSL_SITE) {
  return !simd_any(!vote, site);
}

METAL_FUNC bool simd_is_first(MSL_SITE) {
  return ctz(msl::ballot(true, site)) == msl::lane();
}

// `source` is the lane to read, in terms of `lane` and `argument`.
#define MSL_SHUFFLE(name, ...)                              \
  template <msl::SimdValue T>                               \
  METAL_FUNC T name(T value, ushort argument, MSL_SITE) {   \
    const uint lane = msl::lane();                          \
    return msl::from_lane(value, (__VA_ARGS__) % 32, site); \
  }
MSL_SHUFFLE(simd_shuffle, argument)
MSL_SHUFFLE(simd_broadcast, argument)
MSL_SHUFFLE(simd_shuffle_xor, lane ^ argument)
MSL_SHUFFLE(simd_shuffle_down, lane + argument < 32 ? lane + argument : lane)
MSL_SHUFFLE(simd_shuffle_up, lane >= argument ? lane - argument : lane)
MSL_SHUFFLE(simd_shuffle_rotate_down, lane + argument)
MSL_SHUFFLE(simd_shuffle_rotate_up, lane - argument)
#undef MSL_SHUFFLE

template <msl::SimdValue T>
METAL_FUNC T simd_broadcast_first(T value, MSL_SITE) {
  return simd_broadcast(value, ctz(msl::ballot(true, site)), site);
}

template <msl::SimdValue T>
METAL_FUNC T simd_shuffle_and_fill_down(T value, T filling, ushort delta, MSL_SITE) {
  return simd_shuffle_rotate_down(msl::lane() < delta ? filling : value, delta, site);
}

template <msl::SimdValue T>
METAL_FUNC T simd_shuffle_and_fill_up(T value, T filling, ushort delta, MSL_SITE) {
  return simd_shuffle_rotate_up(msl::lane() + delta >= 32 ? filling : value, delta, site);
}

#define MSL_REDUCTION(name, ...)                                              \
  template <msl::SimdValue T>                                                 \
  METAL_FUNC T name(T value, MSL_SITE) {                                      \
    return msl::reduce(value, [](T a, T b) { return T(__VA_ARGS__); }, site); \
  }
MSL_REDUCTION(simd_sum, a + b)
MSL_REDUCTION(simd_product, a* b)
MSL_REDUCTION(simd_min, min(a, b))
MSL_REDUCTION(simd_max, max(a, b))
MSL_REDUCTION(simd_and, a& b)
MSL_REDUCTION(simd_or, a | b)
MSL_REDUCTION(simd_xor, a ^ b)
#undef MSL_REDUCTION

template <msl::SimdValue T>
METAL_FUNC T simd_prefix_inclusive_sum(T value, MSL_SITE) {
  for (ushort distance = 1; distance < 32; distance *= 2) {
    value += simd_shuffle_and_fill_up(value, T(0), distance, site);
  }
  return value;
}

template <msl::SimdValue T>
METAL_FUNC T simd_prefix_exclusive_sum(T value, MSL_SITE) {
  return simd_shuffle_and_fill_up(simd_prefix_inclusive_sum(value, site), T(0), 1, site);
}

template <typename T, int kColumns, int kRows = kColumns>
struct simdgroup_matrix {
  static_assert(kColumns == 8 && kRows == 8, "a simdgroup matrix is 8 x 8");
  static_assert(msl::Real<T>, "a simdgroup matrix holds float, half or bfloat");

  simdgroup_matrix() = default;

  // Diagonal, not filled.
  METAL_FUNC explicit simdgroup_matrix(T value) {
    const uint row = msl::fragment_row(msl::lane());
    const uint column = msl::fragment_column(msl::lane());
    elements = vec<T, 2>(row == column ? value : T(0), row == column + 1 ? value : T(0));
  }

  METAL_FUNC vec<T, 2>& thread_elements() {
    return elements;
  }
  METAL_FUNC const vec<T, 2>& thread_elements() const {
    return elements;
  }

  [[no_unique_address]] msl::Spare msl_spare;  // the backend's own

 private:
  vec<T, 2> elements;
};

using simdgroup_float8x8 = simdgroup_matrix<float, 8>;
using simdgroup_half8x8 = simdgroup_matrix<half, 8>;
using simdgroup_bfloat8x8 = simdgroup_matrix<bfloat, 8>;

template <typename T, int kColumns, int kRows = kColumns, typename From>
METAL_FUNC simdgroup_matrix<T, kColumns, kRows> make_filled_simdgroup_matrix(From value) {
  simdgroup_matrix<T, kColumns, kRows> matrix;
  matrix.thread_elements() = vec<T, 2>(T(value));
  return matrix;
}

template <typename T, msl::SharedMemoryOf<T> Source>
METAL_FUNC void simdgroup_load(simdgroup_matrix<T, 8>& matrix, Source* source, ulong pitch = 8,
                               ulong2 origin = 0, bool transposed = false, MSL_SITE) {
  msl::require_all_lanes(site);
  source = msl::first_element(source, pitch, origin, transposed);
  matrix.thread_elements().x = source[0];
  matrix.thread_elements().y = source[transposed ? pitch : 1];
}

template <typename T, msl::SharedMemoryOf<T> Target>
METAL_FUNC void simdgroup_store(simdgroup_matrix<T, 8> matrix, Target* target, ulong pitch = 8,
                                ulong2 origin = 0, bool transposed = false, MSL_SITE) {
  msl::require_all_lanes(site);
  target = msl::first_element(target, pitch, origin, transposed);
  target[0] = matrix.thread_elements().x;
  target[transposed ? pitch : 1] = matrix.thread_elements().y;
}

template <typename R, typename A, typename B, typename C>
METAL_FUNC void simdgroup_multiply_accumulate(simdgroup_matrix<R, 8>& result,
                                              simdgroup_matrix<A, 8> a, simdgroup_matrix<B, 8> b,
                                              simdgroup_matrix<C, 8> c, MSL_SITE) {
  const msl::Pair addend = {float(c.thread_elements().x), float(c.thread_elements().y)};
  const msl::Pair sum =
      msl::multiply_accumulate(a.thread_elements(), b.thread_elements(), addend, c.msl_spare, site);
  result.thread_elements() = vec<R, 2>(sum.first, sum.second);
  result.msl_spare = c.msl_spare;
}

template <typename R, typename A, typename B>
METAL_FUNC void simdgroup_multiply(simdgroup_matrix<R, 8>& result, simdgroup_matrix<A, 8> a,
                                   simdgroup_matrix<B, 8> b, MSL_SITE) {
  simdgroup_multiply_accumulate(result, a, b, make_filled_simdgroup_matrix<R, 8>(0), site);
}

}  // namespace metal
