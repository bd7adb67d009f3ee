// For the backends that execute: there the translator has erased every address space.
#pragma once

#define MSL_FOR_OTHER_SPACES(macro)
#define MSL_COPIES_ACROSS_SPACES(Type)

// A method that returns `value`, in terms of `self`, however its object is qualified.
#define MSL_METHOD_AS(qualifier, declaration, value, ...)   \
  METAL_FUNC constexpr declaration(__VA_ARGS__) qualifier { \
    auto& self = *this;                                     \
    return value;                                           \
  }
#define MSL_METHOD(declaration, value, ...)        \
  MSL_METHOD_AS(, declaration, value, __VA_ARGS__) \
  MSL_METHOD_AS(const, declaration, value, __VA_ARGS__)
#define MSL_TEMPLATE_METHOD(parameters, declaration, value) \
  template <parameters>                                     \
  MSL_METHOD_AS(, declaration, value, )                     \
  template <parameters>                                     \
  MSL_METHOD_AS(const, declaration, value, )

#include "scalars.h"

namespace msl {

template <typename T>
inline constexpr bool kIsBufferSpace = true;

template <typename Qualified, typename T>
concept SharedMemoryOf = kSame<Plain<Qualified>, T>;

}  // namespace msl
