// Reads packed integer codes, and turns them into floats.
// Macros: BITS.
#pragma once

#include "common.h"

// Neighbouring words, in loads that are as wide as COUNT allows. The first must be aligned so.
template <int COUNT>
struct Words {
  uint at[COUNT];

  METAL_FUNC void read(device const uint* first) thread {
    constexpr int IN_A_LOAD = COUNT < 4 ? 2 : 4;
    UNROLL
    for (int i = 0; i < COUNT; i += IN_A_LOAD) {
      const vec<uint, IN_A_LOAD> loaded =
          *reinterpret_cast<device const vec<uint, IN_A_LOAD>*>(first + i);
      UNROLL
      for (int j = 0; j < IN_A_LOAD; ++j) {
        at[i + j] = loaded[j];
      }
    }
  }
};

template <>
struct Words<1> {
  uint at[1];

  METAL_FUNC void read(device const uint* first) thread {
    at[0] = *first;
  }
};

// Turns bit fields into floats. Shifts and conversions are slow, so a field stays where it is.
// Its half word is put under a row of ones. One AND then picks the field, and also the exponent of
// a float in which the field's lowest bit counts 1.
struct Fields {
  uint ones;

  // Any number under 2^31 will do. A compiler that knew the ones would spend an OR on every field.
  METAL_FUNC void prepare(uint unknown) thread {
    ones = uint(int(~unknown) >> 31) << 16;
  }

  // Returns the WIDTH bits from `bit` on, less `zero`.
  template <int WIDTH>
  METAL_FUNC float at(uint word, int bit, int zero) const thread {
    const uint under_ones = (bit < 16 ? word : word >> 16) | ones;
    const uint field = ((1u << WIDTH) - 1) << bit % 16;
    const uint power = uint(127 + 23 - bit % 16) << 23;
    return as_type<float>(under_ones & (power | field)) - (as_type<float>(power) + float(zero));
  }
};

// LENGTH neighbouring codes, in MLX's order: each word fills up from its lowest bit.
template <int LENGTH>
struct Codes {
  Words<LENGTH * BITS / 32> words;
  Fields fields;

  METAL_FUNC void read(device const uint* packed, uint index) thread {
    words.read(packed + index / (32 / BITS));
    fields.prepare(index);
  }

  METAL_FUNC float at(int j, int zero = 0) const thread {
    return fields.at<BITS>(words.at[j * BITS / 32], j * BITS % 32, zero);
  }
};
