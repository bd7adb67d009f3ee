// Generated programs call these functions, which Metal lacks or defines differently from PyTorch.
#pragma once

#include "activations.h"

// Tests the bits: isnan() has misbehaved on an M2, and fast maths drops x != x.
METAL_FUNC bool is_nan(float x) {
  return (as_type<uint>(x) & 0x7fffffffu) > 0x7f800000u;
}

// Unlike max() and min(), these keep a NaN.
METAL_FUNC float maximum(float x, float y) {
  return x > y || is_nan(x) ? x : y;
}

METAL_FUNC float minimum(float x, float y) {
  return x < y || is_nan(x) ? x : y;
}

METAL_FUNC float error_function_complement(float x) {
  const float size = min(abs(x), 11.0f);  // the result has underflowed by then
  const float square = size * size;
  const float lost_in_square = fma(size, size, -square);
  const float tail = 2.0f * normal_tail_ratio(M_SQRT2_F * size) * (1.0f - lost_in_square);
  const float result = x < 0.0f ? 2.0f - tail * exp(-square) : tail * exp(-square);
  return is_nan(x) ? x : result;
}

// Each of the next three is a Taylor series near zero, where the plain formula cancels.
METAL_FUNC float error_function(float x) {
  const float square = x * x;
  float p = 1.0f / 9360.0f;
  p = fma(p, square, -1.0f / 1320.0f);
  p = fma(p, square, 1.0f / 216.0f);
  p = fma(p, square, -1.0f / 42.0f);
  p = fma(p, square, 1.0f / 10.0f);
  p = fma(p, square, -1.0f / 3.0f);
  p = fma(p, square, 1.0f);
  const float far = copysign(1.0f - error_function_complement(abs(x)), x);
  return abs(x) < 0.65f ? M_2_SQRTPI_F * x * p : far;
}

METAL_FUNC float exp_minus_one(float x) {
  float p = 1.0f / 40320.0f;
  p = fma(p, x, 1.0f / 5040.0f);
  p = fma(p, x, 1.0f / 720.0f);
  p = fma(p, x, 1.0f / 120.0f);
  p = fma(p, x, 1.0f / 24.0f);
  p = fma(p, x, 1.0f / 6.0f);
  p = fma(p, x, 1.0f / 2.0f);
  p = fma(p, x, 1.0f);
  return abs(x) < 0.5f ? x * p : exp(x) - 1.0f;
}

METAL_FUNC float log_one_plus(float x) {
  const float ratio = x / (2.0f + x);  // log(1 + x) is 2 atanh of it
  const float square = ratio * ratio;
  float p = 2.0f / 9.0f;
  p = fma(p, square, 2.0f / 7.0f);
  p = fma(p, square, 2.0f / 5.0f);
  p = fma(p, square, 2.0f / 3.0f);
  p = fma(p, square, 2.0f);
  return abs(x) < 0.35f ? ratio * p : log(1.0f + x);
}

// Has the sign of the divisor, as in Python.
METAL_FUNC float floor_remainder(float x, float y) {
  const float rest = fmod(x, y);
  return rest != 0.0f && (rest < 0.0f) != (y < 0.0f) ? rest + y : rest;
}

// floor(x / y) would be wrong where the quotient rounds up to a whole number.
METAL_FUNC float floor_quotient(float x, float y) {
  const float rest = fmod(x, y);
  const float whole = rint((x - rest) / y);
  const bool is_one_less = rest != 0.0f && (rest < 0.0f) != (y < 0.0f);
  return y == 0.0f ? x / y : (is_one_less ? whole - 1.0f : whole);
}

// We find the sign ourselves, since a fast pow() may be exp2(y * log2(x)), which has none.
METAL_FUNC float power(float base, float exponent) {
  const float size = exponent == 0.0f || abs(base) == 1.0f ? 1.0f : pow(abs(base), exponent);
  const bool is_whole = rint(exponent) == exponent;
  if (base < 0.0f && base > -INFINITY && !is_whole) {
    return NAN;
  }
  const bool is_odd = is_whole && rint(0.5f * exponent) != 0.5f * exponent;
  return is_odd ? copysign(size, base) : size;
}
