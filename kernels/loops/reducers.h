// These are one thread's accumulators. Each add() takes some pieces, and skips those out of bounds.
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

// This cheaper Max drops NaN. It suits softmax, whose sum brings the NaN back.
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

  template <int PIECES, int WIDTH>
  METAL_FUNC void add(thread const float* terms, thread const bool* is_there) thread {
    float own = Operation::identity();
    UNROLL
    for (int piece = 0; piece < PIECES; ++piece) {
      float folded = terms[piece * WIDTH];
      UNROLL
      for (int i = 1; i < WIDTH; ++i) {
        folded = Operation::combine(folded, terms[piece * WIDTH + i]);
      }
      own = is_there[piece] ? Operation::combine(own, folded) : own;
    }
    value = Operation::combine(value, own);
  }
};

// Finds the mean from the terms' distances to the first, so equal terms give it exactly.
struct Mean {
  float value = 0.0f;
  float count = 0.0f;

  template <int PIECES, int WIDTH>
  METAL_FUNC void add(thread const float* terms, thread const bool* is_there) thread {
    merge(of<PIECES, WIDTH>(terms, is_there));
  }

  template <int PIECES, int WIDTH>
  static METAL_FUNC Mean of(thread const float* terms, thread const bool* is_there) {
    Mean own;
    float distances[PIECES * WIDTH];
    UNROLL
    for (int i = 0; i < PIECES * WIDTH; ++i) {
      distances[i] = terms[i] - terms[0];
    }
    UNROLL
    for (int piece = 0; piece < PIECES; ++piece) {
      own.count += is_there[piece] ? float(WIDTH) : 0.0f;
    }
    Fold<Sum> sum;
    sum.add<PIECES, WIDTH>(distances, is_there);
    own.value = terms[0] + fast::divide(sum.value, max(own.count, 1.0f));
    return own;
  }

  // Returns what the gap between the two adds to their squared deviations.
  METAL_FUNC float merge(Mean other) thread {
    const float gap = other.value - value;
    const float step = gap * fast::divide(other.count, max(count + other.count, 1.0f));
    const float squares = count * step * gap;
    value = count == 0.0f ? other.value : value + step;
    count += other.count;
    return squares;
  }

  // Returns the sum of the terms' distances from a centre.
  METAL_FUNC float about(float centre) const thread {
    return count * (value - centre);
  }
};

// Sums squared deviations from the mean. Chan's formula merges them, so that nothing cancels.
struct Deviation {
  float value = 0.0f;
  Mean mean;

  template <int PIECES, int WIDTH>
  METAL_FUNC void add(thread const float* terms, thread const bool* is_there) thread {
    const Mean own = Mean::of<PIECES, WIDTH>(terms, is_there);
    float squares = 0.0f;
    UNROLL
    for (int piece = 0; piece < PIECES; ++piece) {
      float more = squares;
      UNROLL
      for (int i = 0; i < WIDTH; ++i) {
        const float deviation = terms[piece * WIDTH + i] - own.value;
        more = fma(deviation, deviation, more);
      }
      squares = is_there[piece] ? more : squares;
    }
    value += squares + mean.merge(own);
  }

  // Returns the same terms' squared deviations from another centre.
  METAL_FUNC float about(float centre) const thread {
    return value + mean.about(centre) * (mean.value - centre);
  }
};
