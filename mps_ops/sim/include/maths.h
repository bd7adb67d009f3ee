// Metal's maths, with Metal's overloads: float and half, so a bfloat argument gives a float.
// There is no erf, expm1, log1p, cbrt or hypot.
#pragma once

#include "utilities.h"

#define M_E_F 2.71828182846f
#define M_LOG2E_F 1.44269504089f
#define M_LOG10E_F 0.43429448190f
#define M_LN2_F 0.69314718056f
#define M_LN10_F 2.30258509299f
#define M_PI_F 3.14159265359f
#define M_PI_2_F 1.57079632679f
#define M_PI_4_F 0.78539816340f
#define M_1_PI_F 0.31830988618f
#define M_2_PI_F 0.63661977237f
#define M_2_SQRTPI_F 1.12837916710f
#define M_SQRT2_F 1.41421356237f
#define M_SQRT1_2_F 0.70710678119f

// Each of these extends a scalar function to vectors. Later arguments may be scalars.
#define MSL_VECTOR_1(Result, name)              \
  template <typename T, int N>                  \
  METAL_FUNC vec<Result, N> name(vec<T, N> x) { \
    MSL_EACH_LANE(Result, name(x[i]))           \
  }
#define MSL_VECTOR_2(name)                                          \
  template <typename T, int N>                                      \
  METAL_FUNC vec<T, N> name(vec<T, N> x, msl::Plain<vec<T, N>> y) { \
    MSL_EACH_LANE(T, name(x[i], y[i]))                              \
  }                                                                 \
  template <msl::Scalar S, typename T, int N>                       \
  METAL_FUNC vec<T, N> name(S x, vec<T, N> y) {                     \
    return name(vec<T, N>(x), y);                                   \
  }
#define MSL_VECTOR_3(name)                                                                   \
  template <typename T, int N>                                                               \
  METAL_FUNC vec<T, N> name(vec<T, N> x, msl::Plain<vec<T, N>> y, msl::Plain<vec<T, N>> z) { \
    MSL_EACH_LANE(T, name(x[i], y[i], z[i]))                                                 \
  }

// Each of these defines a function of reals from an expression in floats.
#define MSL_REAL_1(name, ...)      \
  METAL_FUNC float name(float x) { \
    return __VA_ARGS__;            \
  }                                \
  METAL_FUNC half name(half x) {   \
    return half(name(float(x)));   \
  }                                \
  MSL_VECTOR_1(T, name)
#define MSL_REAL_2(name, ...)               \
  METAL_FUNC float name(float x, float y) { \
    return __VA_ARGS__;                     \
  }                                         \
  METAL_FUNC half name(half x, half y) {    \
    return half(name(float(x), float(y)));  \
  }                                         \
  MSL_VECTOR_2(name)
#define MSL_REAL_3(name, ...)                        \
  METAL_FUNC float name(float x, float y, float z) { \
    return __VA_ARGS__;                              \
  }                                                  \
  METAL_FUNC half name(half x, half y, half z) {     \
    return half(name(float(x), float(y), float(z))); \
  }                                                  \
  MSL_VECTOR_3(name)
#define MSL_TEST(name, ...)       \
  METAL_FUNC bool name(float x) { \
    return __VA_ARGS__;           \
  }                               \
  METAL_FUNC bool name(half x) {  \
    return name(float(x));        \
  }                               \
  MSL_VECTOR_1(bool, name)
#define MSL_FROM_LIBM(name) MSL_REAL_1(name, MSL_LIBM(name)(x))

namespace metal {

#define MSL_INTEGER(T)                               \
  METAL_FUNC constexpr T abs(T x) {                  \
    return x < 0 ? -x : x;                           \
  }                                                  \
  METAL_FUNC constexpr T min(T x, T y) {             \
    return y < x ? y : x;                            \
  }                                                  \
  METAL_FUNC constexpr T max(T x, T y) {             \
    return x < y ? y : x;                            \
  }                                                  \
  METAL_FUNC constexpr T clamp(T x, T low, T high) { \
    return min(max(x, low), high);                   \
  }
MSL_INTEGER(char)
MSL_INTEGER(int8_t)
MSL_INTEGER(uchar)
MSL_INTEGER(short)
MSL_INTEGER(ushort)
MSL_INTEGER(int)
MSL_INTEGER(uint)
MSL_INTEGER(long)
MSL_INTEGER(ulong)
#undef MSL_INTEGER

template <msl::Integer T>
METAL_FUNC constexpr T popcount(T x) {
  T count = 0;
  for (uint bit = 0; bit < 8 * sizeof(T); ++bit) {
    count += x >> bit & 1;
  }
  return count;
}

template <msl::Integer T>
METAL_FUNC constexpr T ctz(T x) {
  return popcount(T(~x & (x - 1)));
}

template <msl::Integer T>
METAL_FUNC constexpr T clz(T x) {
  T count = 0;
  for (int bit = 8 * sizeof(T) - 1; bit >= 0 && (x >> bit & 1) == 0; --bit) {
    ++count;
  }
  return count;
}

METAL_FUNC constexpr uint mulhi(uint x, uint y) {
  return ulong(x) * y >> 32;
}

MSL_FROM_LIBM(acos)
MSL_FROM_LIBM(acosh)
MSL_FROM_LIBM(asin)
MSL_FROM_LIBM(asinh)
MSL_FROM_LIBM(atan)
MSL_FROM_LIBM(atanh)
MSL_FROM_LIBM(ceil)
MSL_FROM_LIBM(cos)
MSL_FROM_LIBM(cosh)
MSL_FROM_LIBM(exp)
MSL_FROM_LIBM(exp2)
MSL_FROM_LIBM(fabs)
MSL_FROM_LIBM(floor)
MSL_FROM_LIBM(log)
MSL_FROM_LIBM(log10)
MSL_FROM_LIBM(log2)
MSL_FROM_LIBM(rint)
MSL_FROM_LIBM(round)
MSL_FROM_LIBM(sin)
MSL_FROM_LIBM(sinh)
MSL_FROM_LIBM(sqrt)
MSL_FROM_LIBM(tan)
MSL_FROM_LIBM(tanh)
MSL_FROM_LIBM(trunc)

MSL_REAL_2(atan2, MSL_LIBM(atan2)(x, y))
MSL_REAL_2(copysign, MSL_LIBM(copysign)(x, y))
MSL_REAL_2(fdim, MSL_LIBM(fdim)(x, y))
MSL_REAL_2(fmax, MSL_LIBM(fmax)(x, y))
MSL_REAL_2(fmin, MSL_LIBM(fmin)(x, y))
MSL_REAL_2(fmod, MSL_LIBM(fmod)(x, y))
MSL_REAL_2(pow, MSL_LIBM(pow)(x, y))
MSL_REAL_2(powr, x < 0.0f ? NAN : pow(x, y))
MSL_REAL_2(divide, x / y)
MSL_REAL_2(max, fmax(x, y))
MSL_REAL_2(min, fmin(x, y))
MSL_REAL_2(step, y < x ? 0.0f : 1.0f)

MSL_REAL_3(fma, MSL_LIBM(fma)(x, y, z))
MSL_REAL_3(clamp, fmin(fmax(x, y), z))
MSL_REAL_3(mix, x + (y - x) * z)

MSL_REAL_1(abs, fabs(x))
MSL_REAL_1(exp10, pow(10.0f, x))
MSL_REAL_1(fract, fmin(x - floor(x), 0x1.fffffep-1f))
MSL_REAL_1(rsqrt, 1.0f / sqrt(x))
MSL_REAL_1(saturate, clamp(x, 0.0f, 1.0f))
MSL_REAL_1(sign, x != x ? 0.0f : (x == 0.0f ? x : copysign(1.0f, x)))
MSL_REAL_1(sinpi, sin(M_PI_F*(x - rint(x))) * (fmod(rint(x), 2.0f) == 0.0f ? 1.0f : -1.0f))
MSL_REAL_1(cospi, sinpi(0.5f - fmod(fabs(x), 2.0f)))
MSL_REAL_1(tanpi, sinpi(x) / cospi(x))

MSL_TEST(isnan, x != x)
MSL_TEST(isinf, fabs(x) == INFINITY)
MSL_TEST(isfinite, fabs(x) < INFINITY)
MSL_TEST(signbit, as_type<int>(x) < 0)

METAL_FUNC bool isunordered(float x, float y) {
  return isnan(x) || isnan(y);
}

METAL_FUNC float ldexp(float x, int exponent) {
  return MSL_LIBM(ldexp)(x, exponent);
}

METAL_FUNC float frexp(float x, int& exponent) {
  return MSL_LIBM(frexp)(x, &exponent);
}

METAL_FUNC float sincos(float x, float& cosine) {
  cosine = cos(x);
  return sin(x);
}

template <typename T>
METAL_FUNC constexpr T select(T if_false, T if_true, bool condition) {
  return condition ? if_true : if_false;
}

template <typename T, int N>
METAL_FUNC vec<T, N> select(vec<T, N> if_false, vec<T, N> if_true, vec<bool, N> condition) {
  MSL_EACH_LANE(T, condition[i] ? if_true[i] : if_false[i])
}

template <int N>
METAL_FUNC bool any(vec<bool, N> x) {
  bool found = false;
  MSL_UNROLL
  for (int i = 0; i < N; ++i) {
    found = found || x[i];
  }
  return found;
}

template <int N>
METAL_FUNC bool all(vec<bool, N> x) {
  return !any(!x);
}

template <msl::OneOf<float, half> T, int N>
METAL_FUNC T dot(vec<T, N> x, vec<T, N> y) {
  T sum = x[0] * y[0];
  MSL_UNROLL
  for (int i = 1; i < N; ++i) {
    sum += x[i] * y[i];
  }
  return sum;
}

template <typename T, int N>
METAL_FUNC T length(vec<T, N> x) {
  return sqrt(dot(x, x));
}

template <typename T, int N>
METAL_FUNC vec<T, N> normalize(vec<T, N> x) {
  return x / length(x);
}

// torch compiles in safe mode, where the plain names are the precise ones.
#define MSL_SAME_IN_BOTH_MODES                                                                     \
  using metal::abs, metal::acos, metal::acosh, metal::asin, metal::asinh, metal::atan,             \
      metal::atan2, metal::atanh, metal::ceil, metal::clamp, metal::copysign, metal::cos,          \
      metal::cosh, metal::cospi, metal::exp10, metal::fabs, metal::floor, metal::fma, metal::fmax, \
      metal::fmin, metal::fmod, metal::fract, metal::log, metal::log10, metal::log2, metal::max,   \
      metal::min, metal::pow, metal::powr, metal::rint, metal::round, metal::rsqrt,                \
      metal::saturate, metal::sin, metal::sincos, metal::sinh, metal::sinpi, metal::sqrt,          \
      metal::tan, metal::tanpi, metal::trunc;

namespace precise {
MSL_SAME_IN_BOTH_MODES
using metal::divide, metal::exp, metal::exp2, metal::tanh;
}  // namespace precise

namespace fast {
MSL_SAME_IN_BOTH_MODES
MSL_REAL_2(divide, MSL_FAST_DIVIDE(x, y))
MSL_REAL_1(exp, MSL_FAST_EXP(x))
MSL_REAL_1(exp2, MSL_FAST_EXP2(x))
// NaN above about 45, as on Apple's GPUs.
MSL_REAL_1(tanh, (exp(2.0f * x) - 1.0f) / (exp(2.0f * x) + 1.0f))
}  // namespace fast

}  // namespace metal
