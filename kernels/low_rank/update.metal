// LoRA's two products in one launch: hidden = input @ down, and out = epilogue(scale * hidden @
// up). A threadgroup works out ROWS rows of `hidden`, keeps them, and then walks along the output.
// If the rows are few, several threadgroups repeat the first part and share the second. Macros:
// KERNEL_NAME, INPUT, WEIGHT, INNER, WHOLE_CHUNKS for the input, DOWN_K_CONTIGUOUS,
// DOWN_VECTORIZED, and the epilogue's.
#include "gemm/output.h"
#include "low_rank/thin_product.h"

CONSTANT int MOST_RANK = 128;
CONSTANT int RANKS = 16;  // at a time, so that each thread finishes one element of `hidden`
CONSTANT int COLUMNS = 32;
CONSTANT int PITCH = MOST_RANK + 8;  // which spreads a fragment's rows over the banks

struct UpdateParams {
  GemmParams gemm;  // of the second product. Its `a` counts the rows of the input and of `hidden`
  uint depth;       // of the first
  uint down_along_k;
  uint down_along_rank;
  uint scale_bits;
};

using First = ThinProduct<RANKS, 16 / sizeof(INPUT)>;

// A lane's patch of the rows that its threadgroup has kept.
struct KeptRows {
  threadgroup const float* first;

  METAL_FUNC float at(int row, int k) const thread {
    return first[8 * row * PITCH + k];
  }
};

METAL_FUNC void store_tile(thread Sums<COLUMNS>& sums, float scale, uint2 first,
                           thread const GemmEpilogue& epilogue) {
  constexpr int PAIRS = DOWN * COLUMNS / 8;
  const uint2 size = epilogue.layout.size();
  const bool is_whole = first.x + COLUMNS / 4 <= size.x && first.y + 8 * (DOWN - 1) < size.y;
  if (is_whole) {
    float2 pairs[PAIRS];
    UNROLL
    for (int i = 0; i < PAIRS; ++i) {
      const uint2 at = first + uint2(i / DOWN * 2, i % DOWN * 8);
      pairs[i] = epilogue.apply_to_pair(sums.pair(i % DOWN, i / DOWN) * scale, at.y, at.x);
    }
    UNROLL
    for (int i = 0; i < PAIRS; ++i) {
      epilogue.store_pair(pairs[i], first.y + i % DOWN * 8, first.x + i / DOWN * 2);
    }
    return;
  }
  UNROLL
  for (int i = 0; i < 2 * PAIRS; ++i) {
    const uint2 at = first + uint2(i / DOWN, i % DOWN * 8);
    if (at.x < size.x && at.y < size.y) {
      epilogue.finish(sums.pair(i % DOWN, i / DOWN / 2)[i / DOWN % 2] * scale, at.y, at.x);
    }
  }
}

KERNEL(THREADS)
void KERNEL_NAME(device const INPUT* input, device const WEIGHT* down, device const WEIGHT* up,
                 device INNER* hidden, EPILOGUE_BUFFERS, constant UpdateParams& params,
                 uint3 group [[threadgroup_position_in_grid]], uint3 grid [[threadgroups_per_grid]],
                 uint simdgroup_index [[simdgroup_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float shared[First::SHARED_FLOATS];
  threadgroup float kept[ROWS * PITCH];

  constant GemmParams& gemm = params.gemm;
  const BatchPosition batch(gemm, group.z);
  const uint rank = gemm.k;
  const uint first_row = group.x * ROWS;
  const uint2 owned = owned_by(lane);
  const uint thread_index = 32 * simdgroup_index + lane;

  First::LoaderA<INPUT, WHOLE_CHUNKS> inputs(input + batch.offset(gemm.a) * params.depth,
                                             gemm.a.row * params.depth, 1, first_row + owned.y,
                                             gemm.m, 8);
  for (uint first_rank = 0; first_rank < rank; first_rank += RANKS) {
    First::LoaderB<WEIGHT, DOWN_K_CONTIGUOUS, DOWN_VECTORIZED> downs(
        down, params.down_along_rank, params.down_along_k,
        first_rank + Sums<RANKS>::first_column(lane), rank);
    First::run(inputs, downs, params.depth, shared, simdgroup_index, lane);

    const uint2 at = uint2(first_rank + thread_index % RANKS, thread_index / RANKS);
    const INNER value = INNER(at.x < rank ? First::total(shared, thread_index) : 0.0f);
    kept[at.y * PITCH + at.x] = float(value);
    if (group.y == 0 && at.x < rank && first_row + at.y < gemm.m) {
      hidden[(batch.offset(gemm.a) + (first_row + at.y) * gemm.a.row) * rank + at.x] = value;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  const GemmEpilogue epilogue(EPILOGUE_OPERANDS, layout_of(batch));
  for (uint tile = group.y * SIMDGROUPS + simdgroup_index; tile * COLUMNS < gemm.n;
       tile += grid.y * SIMDGROUPS) {
    const uint first_column = tile * COLUMNS + Sums<COLUMNS>::first_column(lane);
    PatchLoader<WEIGHT, COLUMNS / 4, 1, true, false> ups(up, gemm.b.column, gemm.b.row,
                                                         first_column, gemm.n);
    Sums<COLUMNS> sums;
    for (uint k = 0; k < rank; k += 8) {
      const KeptRows rows = {kept + owned.y * PITCH + k + owned.x};
      ups.fetch<true>(k + owned.y, rank);
      sums.add<1>(rows, ups);
    }
    store_tile(sums, as_type<float>(params.scale_bits), uint2(first_column, first_row + owned.y),
               epilogue);
  }
}
