// The activations' values. Their derivatives are generated, from compiler/ir/derivatives.py.
// NaN goes through all of them, so they compare where min() and max() would drop it.
#pragma once

#include "common.h"

METAL_FUNC float clamp_keeping_nan(float x, float low, float high) {
  return x < low ? low : (x > high ? high : x);
}

// Returns exp(-|x|), which cannot overflow. The FAST one errs by about |x| ulps, which suits a
// gate: the error is large only where the gate is all but shut.
template <bool FAST>
METAL_FUNC float decay_of(float x) {
  return FAST ? fast::exp(-abs(x)) : exp(-abs(x));
}

template <bool FAST = false>
METAL_FUNC float logistic(float x) {
  const float decay = decay_of<FAST>(x);
  return fast::divide(x >= 0.0f ? 1.0f : decay, 1.0f + decay);
}

// Returns logistic(x) * (1 - logistic(x)), without the cancellation.
template <bool FAST = false>
METAL_FUNC float logistic_slope(float x) {
  const float decay = decay_of<FAST>(x);
  const float share = fast::divide(1.0f, 1.0f + decay);
  return decay * share * share;
}

// Metal has no erf. The tail beyond |x| is t * P(t) * exp(-x * x / 2), where P is a minimax fit
// with a relative error of 2.3e-7 for |x| up to 14.5. Past that the tail underflows.
METAL_FUNC float normal_tail_ratio(float size) {
  const float t = fast::divide(1.0f, 1.0f + 0.3125f * size);
  float p = 0.0353278895f;
  p = fma(p, t, -0.135801407f);
  p = fma(p, t, 0.140355084f);
  p = fma(p, t, -0.00452051214f);
  p = fma(p, t, 0.105400569f);
  p = fma(p, t, 0.109672854f);
  p = fma(p, t, 0.124903275f);
  p = fma(p, t, 0.12466235f);
  return t * p;
}

METAL_FUNC float normal_cdf(float x) {
  // The fast exp errs by about x * x ulps here, as rounding its argument does anyway.
  const float tail = normal_tail_ratio(abs(x)) * fast::exp(-0.5f * x * x);
  return x < 0.0f ? tail : 1.0f - tail;
}

METAL_FUNC float relu(float x) {
  return x < 0.0f ? 0.0f : x;
}

METAL_FUNC float relu6(float x) {
  return clamp_keeping_nan(x, 0.0f, 6.0f);
}

METAL_FUNC float gelu(float x) {
  return x * normal_cdf(x);
}

// This equals the usual tanh form, and cannot overflow as a fast tanh does.
METAL_FUNC float gelu_tanh(float x) {
  constexpr float LINEAR = 1.59576912f;  // 2 * sqrt(2 / pi)
  constexpr float CUBIC = 0.044715f * LINEAR;
  constexpr float SATURATED = 30.0f;  // the gate is exactly 0 or 1 from here; keeps x^3 finite
  const float near = clamp_keeping_nan(x, -SATURATED, SATURATED);
  return x * logistic(near * (LINEAR + CUBIC * near * near));
}

METAL_FUNC float silu(float x) {
  return x * logistic(x);
}
