// A model of MetalPerformancePrimitives' matmul2d: its results and its constraints, as the macOS
// 26.2 SDK declares them. It says nothing of speed.
#pragma once

#include "tensors.h"

namespace mpp::tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };

  int m;
  int n;
  int k;
  bool transpose_left;
  bool transpose_right;
  bool relaxed_precision;
  mode matmul_mode;

  constexpr matmul2d_descriptor(int rows, int columns, int depth = -1, bool left = false,
                                bool right = false, bool relaxed = false, mode how = mode::multiply)
      : m(rows),
        n(columns),
        k(depth),
        transpose_left(left),
        transpose_right(right),
        relaxed_precision(relaxed),
        matmul_mode(how) {}
};

}  // namespace mpp::tensor_ops

namespace msl {

// The floating-point rows of the SDK's table, less half with bfloat, which has broken builds.
template <typename Left, typename Right, typename Sum>
concept MppTypes = Real<Left> && Real<Right> && !HalfAndBfloat<Left, Right> &&
                   (kSame<Sum, float> || (kSame<Sum, Left> && kSame<Sum, Right>));

constexpr bool is_mpp_side(int size) {
  return size == 1 || size == 4 || (size > 0 && size % 8 == 0);  // 2 compiles, and gives zeros
}

template <typename T>
inline constexpr bool kIsConst = kSame<const T, T>;

}  // namespace msl

namespace mpp::tensor_ops {

template <matmul2d_descriptor kShape, typename Scope>
class matmul2d {
  static_assert(sizeof(Scope) == 0, "the simulator knows only execution_simdgroups as a scope");
};

template <matmul2d_descriptor kShape, size_t kSimdgroups>
class matmul2d<kShape, metal::execution_simdgroups<kSimdgroups>> {
  static_assert(kShape.m % 16 == 0 || kShape.n % 16 == 0, "m or n must be a multiple of 16");
  static_assert(msl::is_mpp_side(kShape.m) && msl::is_mpp_side(kShape.n),
                "m and n must each be 1, 4 or a multiple of 8");
  static_assert(kShape.k == -1 || (kShape.k > 0 && kShape.k % 16 == 0),
                "k must be dynamic or a multiple of 16");

  template <typename T>
  using Cooperative =
      metal::cooperative_tensor<T, metal::extents<int, kShape.n, kShape.m>,
                                msl::ShuffledLayout<kShape.n, kShape.m, kSimdgroups>>;

 public:
  template <typename Left, typename Right, typename T>
    requires(msl::kIsTensor<msl::Plain<Left>> && msl::kIsTensor<msl::Plain<Right>>)
  Cooperative<T> get_destination_cooperative_tensor() const {
    return {};
  }

  template <typename Left, typename Right, typename Destination>
  void run(Left& left, Right& right, Destination& destination, MSL_SITE) const {
    static_assert(msl::kIsTensor<msl::Plain<Left>> && msl::kIsTensor<msl::Plain<Right>>,
                  "the simulator knows only plain tensors as operands");
    static_assert(
        !msl::kIsConst<typename Left::element_type> && !msl::kIsConst<typename Right::element_type>,
        "MPP takes no tensor of const elements");
    using Sum = typename Destination::value_type;
    static_assert(msl::MppTypes<typename Left::value_type, typename Right::value_type, Sum>,
                  "MPP has no product of these element types");
    msl::enter_scope(kSimdgroups, site);

    if constexpr (msl::kIsTensor<msl::Plain<Destination>>) {
      Cooperative<Sum>().msl_for_each([&](uint16_t, int x, int y) {
        if (destination.msl_holds(x, y)) {
          update(destination.msl_at(x, y), left, right, x, y);
        }
      });
    } else {
      static_assert(msl::kSame<Destination, Cooperative<Sum>>,
                    "the destination belongs to another operation");
      destination.msl_for_each(
          [&](uint16_t i, int x, int y) { update(destination[i], left, right, x, y); });
    }
  }

 private:
  template <typename Operand>
  static float read(const Operand& operand, int x, int y) {
    const float value = operand.msl_holds(x, y) ? float(operand.msl_at(x, y)) : 0.0f;
    // Relaxed, an M5 keeps 11 bits of each significand.
    return kShape.relaxed_precision ? as_type<float>(as_type<uint>(value) & ~0x1fffu) : value;
  }

  template <typename Target, typename Left, typename Right>
  static void update(Target& target, const Left& left, const Right& right, int column, int row) {
    const int depth = kShape.k == -1 ? left.get_extent(kShape.transpose_left) : kShape.k;
    if (depth == 0) {
      return;  // not even zeroed
    }
    const bool adds = kShape.matmul_mode == matmul2d_descriptor::mode::multiply_accumulate;
    float sum = adds ? float(target) : 0.0f;
    for (int k = 0; k < depth; ++k) {
      sum += (kShape.transpose_left ? read(left, row, k) : read(left, k, row)) *
             (kShape.transpose_right ? read(right, k, column) : read(right, column, k));
    }
    target = msl::Plain<Target>(sum);
  }
};

}  // namespace mpp::tensor_ops
