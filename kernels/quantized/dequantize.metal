// Writes rows of the dense weight: all of them, or those that `indices` name, as an embedding does.
// An index outside the weight gives a row of NaN. A thread takes 8 weights.
// Macros: KERNEL_NAME, THREADS, ELEMENT, HAS_INDICES, the type INDEX, and the decoder's.
#include "divisor.h"
#include "quantized/decoder.h"
#include "strided.h"

CONSTANT int RUN = 8;
CONSTANT int WIDTH = 16 / sizeof(ELEMENT);

struct DequantizeParams {
  uint runs;  // in the output
  uint rows;  // of the weight
  Divisor runs_in_a_row;
  Axes indices;
};

KERNEL(THREADS)
void KERNEL_NAME(WEIGHT_BUFFERS(0),
#if HAS_INDICES
                 device const INDEX* indices,
#endif
                 device uint4* out, constant DequantizeParams& params,
                 uint index [[thread_position_in_grid]]) {
  threadgroup float levels[LEVELS];

  const Weight weight = {WEIGHT_OPERANDS(0)};
  stage_levels(weight, levels, index % THREADS);
  if (index >= params.runs) {
    return;
  }
  uint source = index;
  bool exists = true;
#if HAS_INDICES
  const uint2 run_and_row = split(index, params.runs_in_a_row);
  const long row = long(indices[offset_of(run_and_row.y, params.indices)]);
  exists = 0 <= row && row < long(params.rows);
  source = (exists ? uint(row) : 0) * params.runs_in_a_row.value + run_and_row.x;
#endif

  Decoder<RUN> run;
  run.read(weight, source * RUN);
  UNROLL
  for (int j = 0; j < RUN; j += WIDTH) {
    const uint4 nans = uint4(~0u);  // in each of the three types
    out[index * (RUN / WIDTH) + j / WIDTH] = exists ? dequantized_chunk(run, j, levels) : nans;
  }
}
