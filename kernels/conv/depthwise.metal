// Depthwise convolution, forward and transposed. A thread keeps a block of BLOCK_DOWN x
// BLOCK_ACROSS outputs in registers, and reads each source line under it once. A block of several
// rows needs a dilation of 1 down. The grid counts channels along x, and then blocks.
// Macros: KERNEL_NAME, BLOCK_DOWN, TAPS_DOWN, STRIDE_DOWN, the line's and the epilogue's.
#include "conv/depthwise_line.h"
#include "conv/vec4_output.h"

CONSTANT int TAPS = TAPS_DOWN * TAPS_ACROSS;
CONSTANT int PITCH = VEC4S + 1;  // spreads the taps over the memory's banks
CONSTANT int LINES = (BLOCK_DOWN - 1) * STRIDE_DOWN + TAPS_DOWN;

// Unrolled, the loop over the lines loads them all at once. An M1 has registers for 18 pixels.
#define IS_SMALL                                             \
  (((BLOCK_DOWN - 1) * STRIDE_DOWN + TAPS_DOWN) *            \
       ((BLOCK_ACROSS - 1) * STRIDE_ACROSS + TAPS_ACROSS) <= \
   18)

// A phase may have fewer taps than the kernel. A zero weight would not do: 0 * inf is NaN.
METAL_FUNC bool has_tap(constant Phase* phase, uint tap, uint most) {
  return tap < (TRANSPOSED ? phase->taps.value : most);
}

// Turns the weight, in which a channel's taps are adjacent, into vec4s of channels.
METAL_FUNC void stage_weights(threadgroup float* stage, device const ELEMENT* weight, Window window,
                              uint first_channel, uint thread_index) {
  UNROLL
  for (uint first = 0; first < CHANNELS * TAPS; first += THREADS) {
    const uint index = first + thread_index;
    const uint within = index / TAPS;
    const uint tap = index - within * TAPS;
    const uint y = tap / TAPS_ACROSS;
    const uint x = tap - y * TAPS_ACROSS;
    // Every thread reads some weight, so that no load waits for a branch.
    const uint channel = min(first_channel + within, window.params->columns - 1);
    const bool exists =
        has_tap(window.across, x, TAPS_ACROSS) && has_tap(window.down, y, TAPS_DOWN);
    const uint offset = exists ? WeightTaps::place(window, uint3(0, x, y)).z : 0;
    const float value = float(weight[channel * window.params->other.outer + offset]);
    if (within < CHANNELS) {
      stage[4 * PITCH * tap + within] = value;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

METAL_FUNC void accumulate(thread float4* sums, thread const Line& line,
                           threadgroup const float4* weights, Window window) {
  UNROLL
  for (int tap = 0; tap < TAPS_ACROSS; ++tap) {
    if (has_tap(window.across, tap, TAPS_ACROSS)) {
      const float4 weight = weights[tap * PITCH];
      UNROLL
      for (int j = 0; j < BLOCK_ACROSS; ++j) {
        sums[j] = fma(line.under(j, tap), weight, sums[j]);
      }
    }
  }
}

KERNEL(THREADS)
void KERNEL_NAME(device const ELEMENT* source, device const ELEMENT* weight, EPILOGUE_BUFFERS,
                 constant ConvParams& params, uint3 group [[threadgroup_position_in_grid]],
                 uint thread_index [[thread_index_in_threadgroup]]) {
  threadgroup float4 weights[TAPS * PITCH];

  const Window window = window_at(params, uint2(group.y, 0));
  const uint2 share = split(group.x, params.channel_blocks);
  stage_weights(reinterpret_cast<threadgroup float*>(weights), weight, window, share.x * CHANNELS,
                thread_index);

  const uint which_vec4 = thread_index % VEC4S;
  const uint channel = share.x * CHANNELS + 4 * which_vec4;
  const Counter blocks = counter_over(params.blocks_across, params.blocks_down, params.images);
  const uint block = share.y * (THREADS / VEC4S) + thread_index / VEC4S;
  if (block >= blocks.count() || channel >= params.columns) {
    return;
  }
  const uint3 first = blocks.digits(block) * uint3(BLOCK_ACROSS, BLOCK_DOWN, 1);
  const uint3 corner = Pixels::place(window, first);
  const SourceReader reader(source, params.source.channel, channel, params.columns);

  float4 sums[BLOCK_DOWN][BLOCK_ACROSS] = {};
#if IS_SMALL
  UNROLL
#else
  NO_UNROLL
#endif
  for (uint index = 0; index < LINES; ++index) {
    const Line line(reader, params, corner, index);
    UNROLL
    for (int i = 0; i < BLOCK_DOWN; ++i) {
      const uint tap = index - i * STRIDE_DOWN;
      if (has_tap(window.down, tap, TAPS_DOWN)) {
        accumulate(sums[i], line, weights + tap * TAPS_ACROSS * PITCH + which_vec4, window);
      }
    }
  }

  const ConvEpilogue epilogue(EPILOGUE_OPERANDS, layout_of(window));
  UNROLL
  for (int i = 0; i < BLOCK_DOWN; ++i) {
    UNROLL
    for (int j = 0; j < BLOCK_ACROSS; ++j) {
      const uint3 pixel = first + uint3(j, i, 0);
      if (pixel.x < window.across->outputs.value && pixel.y < window.down->outputs.value) {
        finish_vec4(epilogue, sums[i][j], pixel, channel);
      }
    }
  }
}
