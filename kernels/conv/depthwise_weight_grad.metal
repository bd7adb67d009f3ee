// Computes a depthwise convolution's weight gradient, as a float sum for each slice. A block is
// BLOCK_ACROSS pixels of one row. A simdgroup takes a slice of the blocks, for one row of taps.
// The grid counts channels along x, taps down along y, and slices along z.
// Macros: KERNEL_NAME, B_VECTORIZED and the line's.
#include "conv/depthwise_line.h"

CONSTANT int SHARES = 32 / VEC4S;  // lanes that have the same vec4

using GradReader = Vec4Reader<ELEMENT, B_VECTORIZED>;

METAL_FUNC void accumulate(thread float4* sums, thread const Line& line,
                           thread const GradReader& grads, Window window, uint3 first) {
  constant OperandStrides& strides = window.params->other;
  const uint offset = place_in(strides, first.x, first.y, first.z * strides.outer).z;
  UNROLL
  for (int j = 0; j < BLOCK_ACROSS; ++j) {
    const bool is_there = first.x + j < window.across->outputs.value;
    const float4 grad = grads.at(offset + j * strides.x, is_there);
    UNROLL
    for (int tap = 0; tap < TAPS_ACROSS; ++tap) {
      // A gradient of zero would not do: 0 * inf is NaN.
      sums[tap] = is_there ? fma(line.under(j, tap), grad, sums[tap]) : sums[tap];
    }
  }
}

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* source, device const ELEMENT* grad, device float* slices,
                 constant ConvParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  const uint slice = group.z * (THREADS / 32) + simdgroup_index;
  if (slice >= params.slices) {
    return;
  }
  const Window window = window_at(params, uint2(0, 0));
  const uint channel = group.x * CHANNELS + lane % VEC4S * 4;
  const SourceReader reader(source, params.source.channel, channel, params.columns);
  const GradReader grads(grad, params.other.channel, channel, params.columns);
  const Counter blocks = counter_over(params.blocks_across, params.blocks_down, params.images);
  const uint end = min((slice + 1) * params.slice_depth, blocks.count());

  float4 sums[TAPS_ACROSS] = {};
  for (uint block = slice * params.slice_depth + lane / VEC4S; block < end; block += SHARES) {
    const uint3 first = blocks.digits(block) * uint3(BLOCK_ACROSS, 1, 1);
    const Line line(reader, params, Pixels::place(window, first), group.y);
    accumulate(sums, line, grads, window, first);
  }

  slices += slice * params.slice_stride + group.y * params.out.outer;
  const uint written = channel + lane / VEC4S;  // each of the shares writes one channel
  UNROLL
  for (int tap = 0; tap < TAPS_ACROSS; ++tap) {
    float4 sum = sums[tap];
    sum += simd_shuffle_xor(sum, ushort(VEC4S));
    sum += simd_shuffle_xor(sum, ushort(2 * VEC4S));
    if (written < params.columns) {
      slices[written * params.out.column + tap * params.out.middle] = sum[lane / VEC4S];
    }
  }
}
