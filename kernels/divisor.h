// Divides by multiplying with a magic number from the host. Dividends must be under 2^31.
#pragma once

#include "common.h"

struct Divisor {
  uint value;
  uint multiplier;
  uint shift;
};

// Returns (remainder, quotient).
METAL_FUNC uint2 split(uint index, constant Divisor& divisor) {
  const uint quotient = (mulhi(index, divisor.multiplier) + index) >> divisor.shift;
  return uint2(index - quotient * divisor.value, quotient);
}

// Counts through three nested axes. The digits of an index are its place on each, innermost first.
struct Counter {
  constant Divisor* inner;
  constant Divisor* middle;
  uint outer;

  METAL_FUNC uint count() const thread {
    return inner->value * middle->value * outer;
  }

  METAL_FUNC uint3 digits(uint index) const thread {
    const uint2 low = split(index, *inner);
    return uint3(low.x, split(low.y, *middle));
  }

  // Returns the digits of the sum of two indices, by carrying.
  METAL_FUNC uint3 add(uint3 left, uint3 right) const thread {
    uint3 sum = left + right;
    if (sum.x >= inner->value) {
      sum.x -= inner->value;
      sum.y += 1;
    }
    if (sum.y >= middle->value) {
      sum.y -= middle->value;
      sum.z += 1;
    }
    return sum;
  }
};

METAL_FUNC Counter counter_over(constant Divisor& inner, constant Divisor& middle, uint outer) {
  const Counter counter = {&inner, &middle, outer};
  return counter;
}
