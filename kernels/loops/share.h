// A thread's share of a loop is a few pieces, each of WIDTH neighbours along the innermost axis.
// A generated program reads its operands, and writes its results, through this.
// Macros: DEPTH, the number of axes along which a thread's pieces lie; VECTOR, the WIDTH where
// alignment allows, which is 4 or 8; and ITEMS, the elements that a thread then takes at a time.
// With scalar loads, it takes half as many.
#pragma once

#include "divisor.h"
#include "functions.h"
#include "loops/piece.h"

CONSTANT int LOOP_AXES = 8;

// An access is an offset that is linear in the loop indices. A negative one wraps around.
struct Access {
  uint start;
  uint limit;  // if it is a guard: the offset must be under it
  uint strides[LOOP_AXES];
};

// Axes are innermost first. The first DEPTH are a row's, and the rest count the rows.
struct LoopParams {
  uint in_vectors;  // whether every operand can be moved VECTOR elements at a time
  uint goes_down;   // see pointwise.metal
  uint rows;
  uint length;  // the elements that a row's threads cover
  uint rounds;
  uint axes;
  Divisor lanes;  // the threads of a row
  Divisor slices;
  Divisor sizes[LOOP_AXES];
};

template <typename T>
struct Items {
  T at[ITEMS];
};

// A mask has one bit for each piece.
using Mask = uint;
CONSTANT Mask EVERYWHERE = ~0u;

// If its pieces are EVENLY spaced, each offset costs one multiplication, whatever the DEPTH.
template <int WIDTH, int COUNT, bool EVENLY = false>
struct Share {
  CONSTANT int PIECES = WIDTH > 1 ? ITEMS / WIDTH : ITEMS / 2;
  CONSTANT int OWN_ITEMS = PIECES * WIDTH;

  constant Access* accesses;
  uint starts[COUNT];
  uint steps[COUNT];  // from piece to piece, if EVENLY. A piece's place is then its number
  uint places[PIECES][DEPTH];
  bool is_there[PIECES];

  METAL_FUNC void enter_row(uint row, constant Access* all, constant LoopParams& loop) thread {
    accesses = all;
    UNROLL
    for (int access = 0; access < COUNT; ++access) {
      starts[access] = all[access].start;
    }
    for (uint axis = DEPTH; axis < loop.axes; ++axis) {
      const uint2 digits = split(row, loop.sizes[axis]);
      UNROLL
      for (int access = 0; access < COUNT; ++access) {
        starts[access] += digits.x * all[access].strides[axis];
      }
      row = digits.y;
    }
  }

  // `index` counts along the axes from FIRST to DEPTH. A piece past the end lies on the last one.
  template <int FIRST>
  METAL_FUNC void place(int piece, uint index, constant LoopParams& loop) thread {
    is_there[piece] = index < loop.length;
    index = min(index, loop.length - (FIRST == 0 ? WIDTH : 1));
    UNROLL
    for (int axis = FIRST; axis + 1 < DEPTH; ++axis) {
      const uint2 digits = split(index, loop.sizes[axis]);
      places[piece][axis] = digits.x;
      index = digits.y;
    }
    places[piece][DEPTH - 1] = index;
  }

  // Tests a guard, which picks the operand of a concatenation that a piece comes from.
  METAL_FUNC Mask within(int access) const thread {
    Mask mask = 0;
    UNROLL
    for (int piece = 0; piece < PIECES; ++piece) {
      mask |= uint(offset<false>(access, piece) < accesses[access].limit) << piece;
    }
    return mask;
  }

  static METAL_FUNC bool holds(Mask mask, int item) {
    return (mask >> (item / WIDTH) & 1) != 0;
  }

  METAL_FUNC uint position(int access, int item) const thread {
    return offset<false>(access, item / WIDTH) + item % WIDTH * accesses[access].strides[0];
  }

  // Reads an operand that is constant along a row.
  template <typename T>
  METAL_FUNC T read_once(device const T* buffer, int access) const thread {
    return buffer[starts[access]];
  }

  // Unless it VARIES along the innermost axis, one element serves a whole piece. No load is
  // skipped, as a branch would hold up the others: outside the mask, it takes the buffer's first.
  template <bool VARIES, typename Value, typename T>
  METAL_FUNC void read(thread Items<Value>& items, device const T* buffer, int access,
                       Mask mask) const thread {
    constexpr bool IS_DENSE = VARIES && WIDTH > 1;
    UNROLL
    for (int piece = 0; piece < PIECES; ++piece) {
      Piece<T, (IS_DENSE ? WIDTH : 1)> stored;
      stored.read(buffer + (holds(mask, piece * WIDTH) ? offset<IS_DENSE>(access, piece) : 0));
      UNROLL
      for (int i = 0; i < WIDTH; ++i) {
        const int within = IS_DENSE ? i : 0;
        items.at[piece * WIDTH + i] = Value(stored.vec4s[within / 4][within % 4]);
      }
    }
  }

  template <typename Value, typename T>
  METAL_FUNC void write(thread const Items<Value>& items, device T* buffer,
                        int access) const thread {
    UNROLL
    for (int piece = 0; piece < PIECES; ++piece) {
      if (is_there[piece]) {
        write_piece(items.at + piece * WIDTH, buffer + offset<(WIDTH > 1)>(access, piece));
      }
    }
  }

  template <typename Value, typename T>
  static METAL_FUNC void write_piece(thread const Value* values, device T* target) {
    Piece<T, WIDTH> stored = {};
    UNROLL
    for (int i = 0; i < WIDTH; ++i) {
      stored.vec4s[i / 4][i % 4] = T(values[i]);
    }
    stored.write(target);
  }

  template <bool IS_DENSE>
  METAL_FUNC uint offset(int access, int piece) const thread {
    if (EVENLY) {
      return starts[access] + places[piece][0] * steps[access];
    }
    uint sum = starts[access];
    UNROLL
    for (int axis = 0; axis < DEPTH; ++axis) {
      sum += places[piece][axis] * (IS_DENSE && axis == 0 ? 1 : accesses[access].strides[axis]);
    }
    return sum;
  }
};
