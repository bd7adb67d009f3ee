// This core needs macOS 26.2. It calls MetalPerformancePrimitives' matmul2d, which is the
// only way to an M5's matrix units. Its tensors list their axes innermost first.
#pragma once

#include "gemm/staged_tile.h"

// clang-format off
#include <metal_tensor>
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
// clang-format on

#if __METAL_VERSION__ < 400
#error "MPP needs Metal 4.0, and torch has chosen an older version"
#endif

template <typename T>
using Matrix = tensor<device T, dextents<int32_t, 2>, tensor_inline>;

// Wraps `lines` lines of `length` elements, `pitch` apart. MPP takes no const elements.
template <typename T>
METAL_FUNC Matrix<T> matrix_at(device const T* first, uint length, uint lines, uint pitch) {
  // A single line comes with a pitch of 0.
  const array<int32_t, 2> strides = {1, int32_t(max(pitch, length))};
  return Matrix<T>(const_cast<device T*>(first), dextents<int32_t, 2>(int(length), int(lines)),
                   strides);
}

// A tile needs one OUTER x k panel of each operand. "Outer" is m for a, and n for b.
template <typename T, int OUTER, bool K_CONTIGUOUS>
struct Panel {
  // MPP has misaddressed slices 2 GB from their base, so each panel gets a base of its own.
  static METAL_FUNC Matrix<T> at(device const T* operand, uint outer_stride, uint k_stride,
                                 uint outer_start, uint outer_size, uint depth) {
    operand += ulong(outer_start) * outer_stride;
    const uint outer = min(outer_size - outer_start, uint(OUTER));
    return K_CONTIGUOUS ? matrix_at<T>(operand, depth, outer, outer_stride)
                        : matrix_at<T>(operand, outer, depth, k_stride);
  }

  // With a static extent, MPP checks no edge.
  static METAL_FUNC auto unchecked(thread Matrix<T>& panel) {
    constexpr size_t LENGTH = K_CONTIGUOUS ? dynamic_extent : size_t(OUTER);
    constexpr size_t LINES = K_CONTIGUOUS ? size_t(OUTER) : dynamic_extent;
    return panel.template slice<LENGTH, LINES>(0, 0);
  }
};

template <typename T, int ROWS, int COLUMNS, int SCOPE, bool TRANSPOSE_LEFT, bool TRANSPOSE_RIGHT>
struct MppCore {
  // As in PyTorch, float32 is not relaxed, since it would keep only 11 bits.
  CONSTANT bool RELAXED = sizeof(T) == 2;

  // Computes one tile. `origin` is its (column, row) in the output, whose `size` is (n, m).
  // Which thread holds which sum differs from chip to chip, so we always ask.
  template <bool ON_EDGE, typename Left, typename Right, typename Output>
  static METAL_FUNC void run(thread Left& left, thread Right& right, thread const Output& output,
                             uint2 origin, uint2 size) {
    constexpr auto DESCRIPTOR = mpp::tensor_ops::matmul2d_descriptor(
        ROWS, COLUMNS, static_cast<int>(dynamic_extent), TRANSPOSE_LEFT, TRANSPOSE_RIGHT, RELAXED,
        mpp::tensor_ops::matmul2d_descriptor::mode::multiply);
    mpp::tensor_ops::matmul2d<DESCRIPTOR, execution_simdgroups<SCOPE>> matmul;

    auto sums = matmul.template get_destination_cooperative_tensor<Left, Right, float>();
    matmul.run(left, right, sums);
    if (ON_EDGE) {
      finish_one_by_one(sums, output, origin, size);
    } else {
      using Result = typename Output::Result;
      auto results = matmul.template get_destination_cooperative_tensor<Left, Right, Result>();
      finish_together(sums, results, output, origin);
    }
  }

  // Does the same from loaders, which stage DEPTH of k at a time in threadgroup memory, like ggml.
  template <int DEPTH, typename LoaderA, typename LoaderB, typename Output>
  static METAL_FUNC void run_staged(thread LoaderA& a, thread LoaderB& b, uint k,
                                    thread const Output& output, uint2 origin, uint2 size) {
    constexpr auto DESCRIPTOR = mpp::tensor_ops::matmul2d_descriptor(
        ROWS, COLUMNS, DEPTH, TRANSPOSE_LEFT, TRANSPOSE_RIGHT, RELAXED,
        mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
    mpp::tensor_ops::matmul2d<DESCRIPTOR, execution_simdgroups<SCOPE>> matmul;
    Staged left = staged(a.tile);
    Staged right = staged(b.tile);

    auto sums = matmul.template get_destination_cooperative_tensor<Staged, Staged, float>();
    UNROLL
    for (uint16_t i = 0; i < sums.get_capacity(); ++i) {
      if (sums.is_valid_element(i)) {
        sums[i] = 0.0f;
      }
    }
    for (int depth_left = int(k); depth_left > 0; depth_left -= DEPTH) {
      a.template fetch<true>(uint(depth_left));
      b.template fetch<true>(uint(depth_left));
      restage(a.tile, b.tile);
      matmul.run(left, right, sums);
    }
    finish_one_by_one(sums, output, origin, size);
  }

 private:
  using Staged = tensor<threadgroup T, dextents<int32_t, 2>, tensor_inline>;

  template <typename Tile>
  static METAL_FUNC Staged staged(thread const Tile& tile) {
    static_assert(Tile::PITCH == Tile::LINE_LENGTH, "the tile must be dense");
    return Staged(reinterpret_cast<threadgroup T*>(tile.stage),
                  dextents<int32_t, 2>(int(Tile::LINE_LENGTH), int(Tile::LINES)));
  }

  template <typename Sums>
  static METAL_FUNC uint2 place_of(thread Sums& sums, uint16_t i) {
    const auto index = sums.get_multidimensional_index(i);
    return uint2(uint(index[0]), uint(index[1]));
  }

  template <typename Sums, typename Output>
  static METAL_FUNC void finish_one_by_one(thread Sums& sums, thread const Output& output,
                                           uint2 origin, uint2 size) {
    UNROLL
    for (uint16_t i = 0; i < sums.get_capacity(); ++i) {
      if (sums.is_valid_element(i)) {
        const uint2 at = origin + place_of(sums, i);
        if (at.x < size.x && at.y < size.y) {
          output.finish(sums[i], at.y, at.x);
        }
      }
    }
  }

  template <typename Sums, typename Results, typename Output>
  static METAL_FUNC void finish_together(thread Sums& sums, thread Results& results,
                                         thread const Output& output, uint2 origin) {
    UNROLL
    for (uint16_t i = 0; i < sums.get_capacity(); ++i) {
      if (sums.is_valid_element(i)) {
        const uint2 at = origin + place_of(sums, i);
        results[i] = static_cast<typename Output::Result>(output.apply(sums[i], at.y, at.x));
      }
    }
    store(results, output.out, output.layout.pitch(), origin);
  }

  template <typename Results, typename Result>
  static METAL_FUNC void store(thread Results& results, device Result* matrix, uint pitch,
                               uint2 origin) {
    auto tile =
        matrix_at<Result>(matrix + ulong(origin.y) * pitch + origin.x, COLUMNS, ROWS, pitch);
    auto unchecked = tile.template slice<COLUMNS, ROWS>(0, 0);
    results.store(unchecked);
  }
};
