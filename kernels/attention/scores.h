// Turns dot products into scores: by the scale, then the softcap, then the masks.
// Macros: HAS_SOFTCAP, HAS_MASK; and the types MASK and LENGTH_TYPE.
#pragma once

#include "attention/owned_rows.h"

// Every kernel's first buffers. One that is absent is bound to the query, and never read.
#define OPERAND_BUFFERS                                                                \
  device const ELEMENT *query, device const ELEMENT *key, device const ELEMENT *value, \
      device const MASK *mask, device const LENGTH_TYPE *lengths

// It stands for minus infinity wherever that would be subtracted from itself.
CONSTANT float LOWEST = -FLT_MAX;

METAL_FUNC float masked(float score, bool is_visible) {
  return is_visible ? score : -INFINITY;
}

template <typename T>
METAL_FUNC float masked(float score, T addend) {
  return score + float(addend);
}

METAL_FUNC float scaled(float product, constant Scales& scales) {
  if (HAS_SOFTCAP) {
    return scales.softcap * precise::tanh(product * (scales.scale / scales.softcap));
  }
  return product * scales.scale;
}

// The derivative of scaled(), over the scale, from its result.
METAL_FUNC float slope_at(float score, constant Scales& scales) {
  const float ratio = score * (1.0f / scales.softcap);
  return HAS_SOFTCAP ? 1.0f - ratio * ratio : 1.0f;
}

template <typename Rows>
struct Masks {
  uint lines[OWNED];
  int2 seen_by_all;  // of this lane's rows

  METAL_FUNC explicit Masks(thread const Rows& rows) thread {
    UNROLL
    for (int n = 0; n < OWNED; ++n) {
      lines[n] = HAS_MASK ? rows.mask_line(n) : 0;
    }
    seen_by_all = int2(rows.visible(OWNED - 1).x, rows.visible(0).y);
  }

  // `start` is the first walked row of the step.
  METAL_FUNC void apply(thread Block& scores, device const MASK* mask, thread const Rows& rows,
                        int start) const thread {
    UNROLL
    for (int i = 0; HAS_MASK && i < DOWN; ++i) {
      const uint along = rows.along_mask_line(uint(start) + rows.share.walked_row(i));
      UNROLL
      for (int n = 0; n < OWNED; ++n) {
        scores.at[i][n] = masked(scores.at[i][n], mask[lines[n] + along]);
      }
    }
    const int first = start + int(rows.share.block_start());
    if (first < seen_by_all.x || first + BLOCK > seen_by_all.y) {
      hide(scores, rows, start);
    }
  }

 private:
  static METAL_FUNC void hide(thread Block& scores, thread const Rows& rows, int start) {
    UNROLL
    for (int n = 0; n < OWNED; ++n) {
      const int2 visible = rows.visible(n);
      UNROLL
      for (int i = 0; i < DOWN; ++i) {
        const int walked = start + int(rows.share.walked_row(i));
        scores.at[i][n] = masked(scores.at[i][n], visible.x <= walked && walked < visible.y);
      }
    }
  }
};

METAL_FUNC void scale_all(thread Block& products, constant Scales& scales) {
  UNROLL
  for (int k = 0; k < DOWN * OWNED; ++k) {
    products.at[k / OWNED][k % OWNED] = scaled(products.at[k / OWNED][k % OWNED], scales);
  }
}
