// A format is a decoder, and the kernels know nothing else of it. Each format's header defines:
//   Weight           its buffers. A kernel takes WEIGHT_BUFFERS(n), and names WEIGHT_OPERANDS(n)
//   Decoder<LENGTH>  8, 16 or 32 neighbouring weights. The j-th is scale(j) * code(j) + offset()
//
// Decoder::read takes the index that the first of them would have in the dense (N, K) matrix. It
// leaves the arithmetic for later, so that its loads can overlap with other work.
// Macros: BITS, GROUP_SIZE, the type SCALE, NESTED, and the one below that names the format.
#pragma once

#include "quantized/codes.h"

// The values that codes stand for, in a format that has a table of them.
CONSTANT int LEVELS = 16;
using Levels = threadgroup const float*;

#if AFFINE
#include "quantized/affine.h"
#elif SYMMETRIC
#include "quantized/symmetric.h"
#elif Q4_K
#include "quantized/q4_k.h"
#elif Q6_K
#include "quantized/q6_k.h"
#elif NF4
#include "quantized/nf4.h"
#elif DENSE
#include "quantized/dense.h"
#endif

// All of the threadgroup must call it. ggml keeps such a table in threadgroup memory too.
METAL_FUNC void stage_levels(Weight weight, threadgroup float* levels, uint thread_index) {
#if NF4
  if (thread_index < LEVELS) {
    levels[thread_index] = weight.table[thread_index];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
#endif
}

template <int LENGTH>
METAL_FUNC ELEMENT dequantized(thread const Decoder<LENGTH>& run, int j, Levels levels) {
  const float code = run.code(j, levels);
  return ELEMENT(HAS_OFFSETS ? fma(run.scale(j), code, run.offset()) : run.scale(j) * code);
}

// A word holds two 16-bit elements, or one float.
template <typename T>
METAL_FUNC uint word_of(T first, T last) {
  return as_type<uint>(vec<T, 2>(first, last));
}

METAL_FUNC uint word_of(float only, float) {
  return as_type<uint>(only);
}

// Returns the 16 bytes of weights from the j-th on.
template <int LENGTH>
METAL_FUNC uint4 dequantized_chunk(thread const Decoder<LENGTH>& run, int j, Levels levels) {
  constexpr int IN_A_WORD = 4 / sizeof(ELEMENT);
  uint4 chunk;
  UNROLL
  for (int i = 0; i < 4; ++i) {
    const int first = j + i * IN_A_WORD;
    chunk[i] =
        word_of(dequantized(run, first, levels), dequantized(run, first + IN_A_WORD - 1, levels));
  }
  return chunk;
}
