// Metal 4's inline and cooperative tensors, of two axes. Axes are listed innermost first.
// What the specification leaves undefined, or a Mac is known to get wrong, ends the launch.
#pragma once

#include "simdgroups.h"
#include "utilities.h"

namespace metal {

inline constexpr size_t dynamic_extent = ~size_t(0);

template <typename Index, size_t... kExtents>
struct extents {
  static_assert(sizeof...(kExtents) == 2, "the simulator knows only tensors of two axes");
  Index sizes[2];

  template <msl::Integer First, msl::Integer Second>
  constexpr extents(First first, Second second) : sizes{Index(first), Index(second)} {}

  static constexpr size_t static_extent(size_t axis) {
    constexpr size_t all[] = {kExtents...};
    return all[axis];
  }
  constexpr Index extent(size_t axis) const {
    return sizes[axis];
  }
};

template <typename Index, size_t kRank>
  requires(kRank == 2)
using dextents = extents<Index, dynamic_extent, dynamic_extent>;

struct tensor_handle;
struct tensor_inline;

template <size_t kCount>
struct execution_simdgroups {};
using execution_simdgroup = execution_simdgroups<1>;

template <typename Element, typename Extents, typename Descriptor = tensor_handle>
struct tensor {
  static_assert(msl::kSame<Descriptor, tensor_inline>, "torch cannot bind a tensor_handle");
  using element_type = Element;
  using value_type = msl::Plain<Element>;

  template <typename Given, typename Stride>
  tensor(Element* first, const Given& sizes, const array<Stride, 2>& strides, MSL_SITE)
      : first_(first), sizes_{sizes.extent(0), sizes.extent(1)}, pitch_(strides[1]) {
    msl::require(strides[0] == 1, "a tensor's innermost stride must be 1", site);
    msl::require(pitch_ >= sizes_[0], "a tensor's lines must not overlap", site);
  }

  template <typename Given>
  tensor(Element* first, const Given& sizes, MSL_SITE)
      : tensor(first, sizes, array<long, 2>{1, sizes.extent(0)}, site) {}

  int get_extent(size_t axis) const {
    return sizes_[axis];
  }

  template <size_t kLength = dynamic_extent, size_t kLines = dynamic_extent>
  auto slice(long x, long y, MSL_SITE) const {
    static_assert((kLength != dynamic_extent || Extents::static_extent(0) == dynamic_extent) &&
                      (kLines != dynamic_extent || Extents::static_extent(1) == dynamic_extent),
                  "a static extent cannot become dynamic");
    const long length = kLength == dynamic_extent ? sizes_[0] - x : kLength;
    const long lines = kLines == dynamic_extent ? sizes_[1] - y : kLines;
    const bool is_inside = x >= 0 && y >= 0 && length >= 0 && lines >= 0 &&
                           x + length <= sizes_[0] && y + lines <= sizes_[1];
    msl::require(is_inside, "a slice reaches past its tensor", site);
    msl::require((y * pitch_ + x) * sizeof(Element) < 1ul << 31,
                 "a slice starts 2 GB or more from its base", site);
    using Sliced = extents<int, kLength, kLines>;
    return tensor<Element, Sliced, Descriptor>(first_ + y * pitch_ + x, Sliced(length, lines),
                                               array<long, 2>{1, pitch_}, site);
  }

  // The rest is for the stand-in alone. Only a dynamic extent is checked.
  bool msl_holds(int x, int y) const {
    return (Extents::static_extent(0) != dynamic_extent || x < sizes_[0]) &&
           (Extents::static_extent(1) != dynamic_extent || y < sizes_[1]);
  }
  Element& msl_at(int x, int y) const {
    return first_[y * pitch_ + x];
  }

 private:
  Element* first_;
  long sizes_[2];
  long pitch_;
};

}  // namespace metal

namespace msl {

template <typename T>
inline constexpr bool kIsTensor = false;
template <typename Element, typename Extents, typename Descriptor>
inline constexpr bool kIsTensor<metal::tensor<Element, Extents, Descriptor>> = true;

// Deals a tile's elements out to threads, with gaps, and differently in each threadgroup.
template <int kColumns, int kRows, int kSimdgroups>
struct ShuffledLayout {
  static constexpr uint kThreads = 32 * kSimdgroups;
  static constexpr uint kCapacity = (kColumns * kRows + kThreads - 1) / kThreads + 1;

  // Its position in the tile, row by row; past the tile for a gap.
  static uint position(uint index) {
    constexpr ulong kPrimes[] = {1, 100003, 100019, 100043};
    const GroupFacts facts = group_facts();
    const uint slot = facts.thread_index % kThreads * kCapacity + index;
    return (slot * kPrimes[facts.serial % 4] + 97 * facts.serial + 1) % (kThreads * kCapacity);
  }
};

}  // namespace msl

namespace metal {

template <typename T, typename Extents, typename Layout>
struct cooperative_tensor {
  using value_type = T;

  // A Mac leaves it uninitialised.
  cooperative_tensor() {
    for (uint16_t i = 0; i < get_capacity(); ++i) {
      elements_[i] = T(msl::Real<T> ? NAN : -1.0f);
      positions_[i] = Layout::position(i);
    }
  }

  uint16_t get_capacity() const {
    return Layout::kCapacity;
  }
  bool is_valid_element(uint16_t index) const {
    return positions_[index] < kColumns * Extents::static_extent(1);
  }
  T& operator[](uint16_t index) {
    return elements_[index];
  }
  const T& operator[](uint16_t index) const {
    return elements_[index];
  }

  array<int, 2> get_multidimensional_index(uint16_t index, MSL_SITE) const {
    msl::require(is_valid_element(index), "an invalid element has no index", site);
    return {int(positions_[index] % kColumns), int(positions_[index] / kColumns)};
  }

  template <typename Element, typename Other>
  void load(const tensor<Element, Other, tensor_inline>& source) {
    static_assert(msl::kSame<msl::Plain<Element>, T>, "a load cannot change the element type");
    msl_for_each([&](uint16_t i, int x, int y) {
      x *= source.get_extent(0) != 1;
      y *= source.get_extent(1) != 1;
      elements_[i] = source.msl_holds(x, y) ? T(source.msl_at(x, y)) : T(0);
    });
  }

  template <typename Element, typename Other>
  void store(tensor<Element, Other, tensor_inline>& target) const {
    static_assert(msl::kSame<msl::Plain<Element>, T>, "a store cannot change the element type");
    msl_for_each([&](uint16_t i, int x, int y) {
      if (target.msl_holds(x, y)) {
        target.msl_at(x, y) = elements_[i];
      }
    });
  }

  template <typename Visit>
  void msl_for_each(Visit visit) const {
    for (uint16_t i = 0; i < get_capacity(); ++i) {
      if (is_valid_element(i)) {
        visit(i, positions_[i] % kColumns, positions_[i] / kColumns);
      }
    }
  }

 private:
  static constexpr uint kColumns = Extents::static_extent(0);
  T elements_[Layout::kCapacity];
  uint positions_[Layout::kCapacity];
};

}  // namespace metal
