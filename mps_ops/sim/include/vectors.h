// Metal's vectors. The translator turns v.xy into v.swizzle<0, 1>().
#pragma once

#include "scalars.h"

namespace metal {
template <typename T, int N>
struct vec;
}

namespace msl {

template <typename T, int N>
struct Lanes {
  static_assert(N >= 2 && N <= 4, "a Metal vector has 2, 3 or 4 components");
};
template <typename T>
struct alignas(2 * sizeof(T)) Lanes<T, 2> {
  T x, y;
};
template <typename T>
struct alignas(4 * sizeof(T)) Lanes<T, 3> {
  T x, y, z, padding;
};
template <typename T>
struct alignas(4 * sizeof(T)) Lanes<T, 4> {
  T x, y, z, w;
};

template <typename T>
inline constexpr int kWidth = 1;
template <typename T, int N>
inline constexpr int kWidth<metal::vec<T, N>> = N;

template <typename T>
struct ElementOf : Identity<T> {};
template <typename T, int N>
struct ElementOf<metal::vec<T, N>> : Identity<T> {};
template <typename T>
using Element = typename ElementOf<T>::type;

template <typename T>
concept Vector = kWidth<Plain<T>> != 1;

template <typename From, typename To>
concept Converts = requires(From from, void (*take)(To)) { take(from); };

// The left side of `v.xy = ...`.
template <typename V, int... kLanes>
struct SwizzleTarget {
  using Value = metal::vec<Element<Plain<V>>, sizeof...(kLanes)>;
  V& whole;

  METAL_FUNC void operator=(Value value) const {
    int from = 0;
    ((whole[kLanes] = value[from++]), ...);
  }
#define MSL_UPDATE(op)                                  \
  METAL_FUNC void operator op## = (Value value) const { \
    *this = Value(whole[kLanes]...) op value;           \
  }
  MSL_UPDATE(+)
  MSL_UPDATE(-)
  MSL_UPDATE(*)
  MSL_UPDATE(/)
#undef MSL_UPDATE
};

}  // namespace msl

// Builds a vec<Result, N> from an expression in the lane `i`.
#define MSL_EACH_LANE(Result, ...)   \
  metal::vec<Result, N> result;      \
  MSL_UNROLL                         \
  for (int i = 0; i < N; ++i) {      \
    result[i] = Result(__VA_ARGS__); \
  }                                  \
  return result;

namespace metal {

template <typename T, int N>
struct vec : msl::Lanes<T, N> {
  using Lanes = msl::Lanes<T, N>;

  vec() = default;
  MSL_COPIES_ACROSS_SPACES(vec)

  template <msl::Scalar From>
  METAL_FUNC constexpr explicit(!msl::Converts<From, T>) vec(From value) : Lanes(splat(T(value))) {}

  template <typename... From>
    requires(sizeof...(From) == N && (!msl::Vector<From> && ...))
  METAL_FUNC constexpr vec(From... values) : Lanes{T(values)...} {}

  // From a vector of another type, or from a mix such as (float2, float, float).
  template <typename... From>
    requires((msl::Vector<From> || ...) && (msl::kWidth<From> + ...) == N &&
             !(msl::kSame<From, vec> && ...))
  METAL_FUNC explicit(sizeof...(From) == 1) vec(From... parts) : Lanes{} {
    int next = 0;
    (fill_from(parts, next), ...);
  }

  MSL_METHOD(auto& operator[], (&self.x)[lane], int lane)
  MSL_TEMPLATE_METHOD(int... kLanes, auto swizzle, (vec<T, sizeof...(kLanes)>(self[kLanes]...)))
  MSL_TEMPLATE_METHOD(int... kLanes, auto assign_swizzle, target<kLanes...>(self))

#define MSL_UNARY(Result, op) \
  friend METAL_FUNC vec<Result, N> operator op(vec a){MSL_EACH_LANE(Result, op a[i])}
#define MSL_BINARY(Result, op) \
  friend METAL_FUNC vec<Result, N> operator op(vec a, vec b){MSL_EACH_LANE(Result, a[i] op b[i])}
  MSL_UNARY(T, -)
  MSL_UNARY(T, ~)
  MSL_UNARY(bool, !)
  MSL_BINARY(T, +)
  MSL_BINARY(T, -)
  MSL_BINARY(T, *)
  MSL_BINARY(T, /)
  MSL_BINARY(T, %)
  MSL_BINARY(T, &)
  MSL_BINARY(T, |)
  MSL_BINARY(T, ^)
  MSL_BINARY(T, <<)
  MSL_BINARY(T, >>)
  MSL_BINARY(bool, ==)
  MSL_BINARY(bool, !=)
  MSL_BINARY(bool, <)
  MSL_BINARY(bool, <=)
  MSL_BINARY(bool, >)
  MSL_BINARY(bool, >=)
  MSL_BINARY(bool, &&)
  MSL_BINARY(bool, ||)
#undef MSL_UNARY
#undef MSL_BINARY

 private:
  static METAL_FUNC constexpr Lanes splat(T value) {
    if constexpr (N == 2) {
      return {value, value};
    } else {
      return {value, value, value, value};
    }
  }

  template <typename Part>
  METAL_FUNC void fill_from(Part part, int& next) {
    if constexpr (msl::Vector<Part>) {
      MSL_UNROLL
      for (int i = 0; i < msl::kWidth<Part>; ++i) {
        (*this)[next++] = T(part[i]);
      }
    } else {
      (*this)[next++] = T(part);
    }
  }

  template <int... kLanes, typename V>
  static METAL_FUNC msl::SwizzleTarget<V, kLanes...> target(V& whole) {
    return {whole};
  }
};

#define MSL_UPDATE(op)                                     \
  template <msl::Vector V>                                 \
  METAL_FUNC V& operator op## = (V & a, msl::Plain<V> b) { \
    a = msl::Plain<V>(a) op b;                             \
    return a;                                              \
  }
MSL_UPDATE(+)
MSL_UPDATE(-)
MSL_UPDATE(*)
MSL_UPDATE(/)
MSL_UPDATE(%)
MSL_UPDATE(&)
MSL_UPDATE(|)
MSL_UPDATE(^)
MSL_UPDATE(<<)
MSL_UPDATE(>>)
#undef MSL_UPDATE

}  // namespace metal

#define MSL_VECTORS(T)           \
  using T##2 = metal::vec<T, 2>; \
  using T##3 = metal::vec<T, 3>; \
  using T##4 = metal::vec<T, 4>;
MSL_VECTORS(bool)
MSL_VECTORS(char)
MSL_VECTORS(uchar)
MSL_VECTORS(short)
MSL_VECTORS(ushort)
MSL_VECTORS(int)
MSL_VECTORS(uint)
MSL_VECTORS(long)
MSL_VECTORS(ulong)
MSL_VECTORS(half)
MSL_VECTORS(bfloat)
MSL_VECTORS(float)
#undef MSL_VECTORS
