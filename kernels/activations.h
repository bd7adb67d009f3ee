// Each activation has apply(x), backward(grad, x) = grad * f'(x), and curvature(x) = f''(x).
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

METAL_FUNC float normal_density(float x) {
  return 0.39894228f * exp(-0.5f * x * x);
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

struct Identity {
  static METAL_FUNC float apply(float x) {
    return x;
  }
};

struct Relu {
  static METAL_FUNC float apply(float x) {
    return x < 0.0f ? 0.0f : x;
  }
  static METAL_FUNC float backward(float grad, float x) {
    return x <= 0.0f ? 0.0f : grad;
  }
  static METAL_FUNC float curvature(float) {
    return 0.0f;
  }
};

struct Relu6 {
  static METAL_FUNC float apply(float x) {
    return clamp_keeping_nan(x, 0.0f, 6.0f);
  }
  static METAL_FUNC float backward(float grad, float x) {
    return x <= 0.0f || x >= 6.0f ? 0.0f : grad;
  }
  static METAL_FUNC float curvature(float) {
    return 0.0f;
  }
};

struct Gelu {
  static METAL_FUNC float apply(float x) {
    return x * normal_cdf(x);
  }
  static METAL_FUNC float backward(float grad, float x) {
    return grad * (normal_cdf(x) + x * normal_density(x));
  }
  static METAL_FUNC float curvature(float x) {
    const float density = normal_density(x);
    return 2.0f * density - x * (x * density);
  }
};

// x * logistic(gate(x)), which equals the usual tanh form and cannot overflow as a fast tanh does.
struct GeluTanh {
  CONSTANT float LINEAR = 1.59576912f;  // 2 * sqrt(2 / pi)
  CONSTANT float CUBIC = 0.044715f * LINEAR;
  CONSTANT float SATURATED = 30.0f;  // the gate is exactly 0 or 1 from here; keeps x^3 finite

  static METAL_FUNC float gate(float x) {
    return x * (LINEAR + CUBIC * x * x);
  }
  static METAL_FUNC float gate_slope(float x) {
    return LINEAR + 3.0f * CUBIC * x * x;
  }
  static METAL_FUNC float apply(float x) {
    return x * logistic(gate(clamp_keeping_nan(x, -SATURATED, SATURATED)));
  }
  static METAL_FUNC float backward(float grad, float input) {
    const float x = clamp_keeping_nan(input, -SATURATED, SATURATED);
    return grad * (logistic(gate(x)) + x * logistic_slope(gate(x)) * gate_slope(x));
  }
  static METAL_FUNC float curvature(float input) {
    const float x = clamp_keeping_nan(input, -SATURATED, SATURATED);
    const float slope = gate_slope(x);
    const float bend = (1.0f - 2.0f * logistic(gate(x))) * slope * slope + 6.0f * CUBIC * x;
    return logistic_slope(gate(x)) * (2.0f * slope + x * bend);
  }
};

struct Silu {
  static METAL_FUNC float apply(float x) {
    return x * logistic(x);
  }
  static METAL_FUNC float backward(float grad, float x) {
    return grad * (logistic(x) + x * logistic_slope(x));
  }
  static METAL_FUNC float curvature(float x) {
    return logistic_slope(x) * (2.0f + x * (1.0f - 2.0f * logistic(x)));
  }
};

struct Sigmoid {
  static METAL_FUNC float apply(float x) {
    return logistic(x);
  }
  static METAL_FUNC float backward(float grad, float x) {
    return grad * logistic_slope(x);
  }
  static METAL_FUNC float curvature(float x) {
    return logistic_slope(x) * (1.0f - 2.0f * logistic(x));
  }
};

struct Tanh {
  // The fast tanh gives NaN above about 45.
  static METAL_FUNC float apply(float x) {
    return precise::tanh(x);
  }
  static METAL_FUNC float backward(float grad, float x) {
    return grad * (4.0f * logistic_slope(2.0f * x));
  }
  static METAL_FUNC float curvature(float x) {
    return -8.0f * apply(x) * logistic_slope(2.0f * x);
  }
};
