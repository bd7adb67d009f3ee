// What a thread keeps of its own terms. Each add() takes a few, of which some may not be there.
#pragma once

#include "functions.h"

struct Sum {
  static METAL_FUNC float identity() {
    return 0.0f;
  }
  static METAL_FUNC float combine(float x, float y) {
    return x + y;
  }
};

struct Max {
  static METAL_FUNC float identity() {
    return -INFINITY;
  }
  static METAL_FUNC float combine(float x, float y) {
    return maximum(x, y);
  }
};

struct Min {
  static METAL_FUNC float identity() {
    return INFINITY;
  }
  static METAL_FUNC float combine(float x, float y) {
    return minimum(x, y);
  }
};

// A cheaper Max that drops NaN. For softmax, whose sum brings it back.
struct Peak {
  static METAL_FUNC float identity() {
    return -INFINITY;
  }
  static METAL_FUNC float combine(float x, float y) {
    return fmax(x, y);
  }
};

template <typename Operation>
struct Fold {
  float value = Operation::identity();

  template <int COUNT>
  METAL_FUNC void add(thread const float* terms, thread const bool* is_there) thread {
    float own = is_there[0] ? terms[0] : Operation::identity();
    UNROLL
    for (int i = 1; i < COUNT; ++i) {
      own = is_there[i] ? Operation::combine(own, terms[i]) : own;
    }
    value = Operation::combine(value, own);
  }
};

// Squared deviations from the terms' own mean, merged by Chan's formula, so that nothing cancels.
struct Deviation {
  float value = 0.0f;
  float mean = 0.0f;
  float count = 0.0f;

  template <int COUNT>
  METAL_FUNC void add(thread const float* terms, thread const bool* is_there) thread {
    float sum = 0.0f;
    float added = 0.0f;
    UNROLL
    for (int i = 0; i < COUNT; ++i) {
      sum = is_there[i] ? sum + terms[i] : sum;
      added += float(is_there[i]);
    }
    if (added == 0.0f) {
      return;
    }
    const float own_mean = fast::divide(sum, added);
    float squares = 0.0f;
    UNROLL
    for (int i = 0; i < COUNT; ++i) {
      const float deviation = terms[i] - own_mean;
      squares = is_there[i] ? fma(deviation, deviation, squares) : squares;
    }
    const float gap = own_mean - mean;
    const float step = gap * fast::divide(added, count + added);
    value += squares + count * gap * step;
    mean = count == 0.0f ? own_mean : mean + step;
    count += added;
  }

  // The same terms' squared deviations from another centre.
  METAL_FUNC float about(float centre) const thread {
    const float gap = mean - centre;
    return value + count * gap * gap;
  }
};
