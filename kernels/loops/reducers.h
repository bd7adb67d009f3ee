// What a thread keeps of its own terms. Each add() takes some pieces, which may not be there.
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

// Squared deviations from the terms' own mean, merged by Chan's formula, so that nothing cancels.
struct Deviation {
  float value = 0.0f;
  float mean = 0.0f;
  float count = 0.0f;

  template <int PIECES, int WIDTH>
  METAL_FUNC void add(thread const float* terms, thread const bool* is_there) thread {
    Fold<Sum> sum;
    sum.add<PIECES, WIDTH>(terms, is_there);
    float added = 0.0f;
    UNROLL
    for (int piece = 0; piece < PIECES; ++piece) {
      added += is_there[piece] ? float(WIDTH) : 0.0f;
    }
    const float own_mean = fast::divide(sum.value, max(added, 1.0f));
    float squares = 0.0f;
    UNROLL
    for (int piece = 0; piece < PIECES; ++piece) {
      float more = squares;
      UNROLL
      for (int i = 0; i < WIDTH; ++i) {
        const float deviation = terms[piece * WIDTH + i] - own_mean;
        more = fma(deviation, deviation, more);
      }
      squares = is_there[piece] ? more : squares;
    }
    const float gap = own_mean - mean;
    const float step = gap * fast::divide(added, max(count + added, 1.0f));
    value += squares + count * step * gap;
    mean = count == 0.0f ? own_mean : mean + step;
    count += added;
  }

  // The same terms' squared deviations from another centre.
  METAL_FUNC float about(float centre) const thread {
    const float gap = mean - centre;
    return value + count * gap * gap;
  }
};
