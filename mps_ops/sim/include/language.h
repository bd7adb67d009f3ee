// What Metal has without any #include, and the means to call a kernel.
#pragma once

#include "packed_vectors.h"

namespace msl {

template <size_t kSize>
METAL_FUNC auto word_of_size() {
  if constexpr (kSize >= 8) {
    return metal::vec<uint, kSize / 4>();
  } else if constexpr (kSize == 4) {
    return uint();
  } else if constexpr (kSize == 2) {
    return ushort();
  } else {
    return uchar();
  }
}

// Copies a struct of bytes in the widest words that its alignment allows.
template <typename T>
METAL_FUNC void copy_in_words(T& to, const T& from) {
  constexpr size_t kSize = alignof(T) < 16 ? alignof(T) : 16;
  using Word = decltype(word_of_size<kSize>());
  MSL_UNROLL
  for (size_t i = 0; i < sizeof(T) / kSize; ++i) {
    reinterpret_cast<Word*>(&to)[i] = reinterpret_cast<const Word*>(&from)[i];
  }
}

// Each of these supplies one argument of a kernel, as whatever type the kernel declares.

struct Buffer {
  void* address;

  template <typename P>
  METAL_FUNC P as() const {
    return convert(Identity<P>());
  }

 private:
  template <typename T>
  METAL_FUNC T* convert(Identity<T*>) const {
    static_assert(kIsBufferSpace<T>, "a buffer must be in the device or constant address space");
    return (T*)address;
  }
  template <typename T>
  METAL_FUNC T& convert(Identity<T&>) const {
    return *convert(Identity<T*>());
  }
  template <typename T>
  METAL_FUNC T convert(Identity<T>) const {
    static_assert(sizeof(T) == 0, "a kernel argument must be a buffer or have an attribute");
  }
};

struct Position {
  Triple value;

  template <typename P>
  METAL_FUNC P as() const {
    static_assert(OneOf<Element<P>, uint, ushort> && kWidth<P> <= 3,
                  "a position or size must be a uint or ushort of 1 to 3 components");
    if constexpr (kWidth<P> == 1) {
      return P(value.x);
    } else if constexpr (kWidth<P> == 2) {
      return P(value.x, value.y);
    } else {
      return P(value.x, value.y, value.z);
    }
  }
};

template <bool kOfSimdgroups>
struct Index {
  uint value;

  template <typename P>
  METAL_FUNC P as() const {
    static_assert(OneOf<P, uint, ushort>, "an index attribute must be a scalar uint or ushort");
    return P(value);
  }
};
using ThreadIndex = Index<false>;
using SimdgroupIndex = Index<true>;

constexpr bool at_most_one_bit(uint bits) {
  return (bits & (bits - 1)) == 0;
}

template <auto kKernel, typename... P, typename... Source>
METAL_FUNC void invoke_as(void (*)(P...), Source... sources) {
  // Specification 5.2.3.6.
  static_assert(at_most_one_bit((0 | ... | (kSame<Source, Position> << kWidth<P>))),
                "position and size attributes must all have the same number of components");
  static_assert(at_most_one_bit((0 | ... | (kSame<Source, SimdgroupIndex> << kSame<P, uint>))),
                "simdgroup attributes must all be uint or all be ushort");
  kKernel(sources.template as<P>()...);
}

template <auto kKernel, typename... Source>
METAL_FUNC void invoke(Source... sources) {
  invoke_as<kKernel>(decltype(kKernel)(), sources...);
}

}  // namespace msl
