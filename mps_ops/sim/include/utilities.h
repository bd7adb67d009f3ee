// Type traits, numeric limits and arrays.
#pragma once

#include "vectors.h"

#define INFINITY as_type<float>(0x7f800000u)
#define NAN as_type<float>(0x7fc00000u)
#define HUGE_VALF INFINITY
#define HUGE_VALH half(INFINITY)
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define MAXFLOAT FLT_MAX
#define HALF_MAX half(65504.0f)
#define MAXHALF HALF_MAX
#define CHAR_BIT 8
#define SHRT_MAX 32767
#define SHRT_MIN (-SHRT_MAX - 1)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LONG_MAX 9223372036854775807l
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 18446744073709551615ul

namespace metal {

template <typename T, T kValue>
struct integral_constant {
  static constexpr T value = kValue;
};
template <bool kValue>
using bool_constant = integral_constant<bool, kValue>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

// This only tells Apple's compiler that all threads have the same value.
template <typename T>
using uniform = T;
template <typename T>
METAL_FUNC constexpr T make_uniform(T value) {
  return value;
}

template <bool, typename T = void>
struct enable_if {};
template <typename T>
struct enable_if<true, T> : msl::Identity<T> {};
template <bool kCondition, typename T = void>
using enable_if_t = typename enable_if<kCondition, T>::type;

template <bool, typename Yes, typename No>
struct conditional : msl::Identity<Yes> {};
template <typename Yes, typename No>
struct conditional<false, Yes, No> : msl::Identity<No> {};
template <bool kCondition, typename Yes, typename No>
using conditional_t = typename conditional<kCondition, Yes, No>::type;

template <typename T>
struct remove_reference : msl::Identity<T> {};
template <typename T>
struct remove_reference<T&> : msl::Identity<T> {};
template <typename T>
using remove_reference_t = typename remove_reference<T>::type;
template <typename T>
using remove_cv = msl::WithoutCv<T>;
template <typename T>
using remove_cv_t = typename remove_cv<T>::type;
template <typename T>
using remove_addrspace_t = typename msl::WithoutSpace<T>::type;

template <typename T>
T&& declval();

template <typename A, typename B>
struct is_same : bool_constant<msl::kSame<A, B>> {};
template <typename A, typename B>
inline constexpr bool is_same_v = msl::kSame<A, B>;
template <typename From, typename To>
inline constexpr bool is_convertible_v = msl::Converts<From, To>;

// In Metal, most of these hold for a vector if they hold for its element E.
#define MSL_TRAIT(name, ...)                                      \
  template <typename T, typename E = msl::Element<msl::Plain<T>>> \
  struct name : bool_constant<__VA_ARGS__> {};                    \
  template <typename T>                                           \
  inline constexpr bool name##_v = name<T>::value;
MSL_TRAIT(is_integral, msl::Integer<E>)
MSL_TRAIT(is_floating_point, msl::Real<E>)
MSL_TRAIT(is_arithmetic, msl::Scalar<E>)
MSL_TRAIT(is_scalar, msl::Scalar<msl::Plain<T>>)
MSL_TRAIT(is_signed, msl::Real<E> || msl::OneOf<E, char, int8_t, short, int, long>)
MSL_TRAIT(is_unsigned, msl::OneOf<E, bool, uchar, ushort, uint, ulong>)
#undef MSL_TRAIT

template <typename T>
struct numeric_limits;

template <msl::Integer T>
struct numeric_limits<T> {
  static constexpr bool has_infinity = false;
  static constexpr T max() {
    return T(~0ul >> (64 - 8 * sizeof(T) + is_signed_v<T>));
  }
  static constexpr T min() {
    return is_signed_v<T> ? T(-max() - 1) : T(0);
  }
  static constexpr T lowest() {
    return min();
  }
};

template <msl::Real T>
struct numeric_limits<T> {
  static constexpr bool has_infinity = true;
  static constexpr T max() {
    return by_type(FLT_MAX, 65504.0f, 0x1.fep127f);
  }
  static constexpr T min() {
    return by_type(FLT_MIN, 0x1p-14f, FLT_MIN);
  }
  static constexpr T lowest() {
    return -max();
  }
  static constexpr T epsilon() {
    return by_type(FLT_EPSILON, 0x1p-10f, 0x1p-7f);
  }
  static constexpr T infinity() {
    return T(INFINITY);
  }
  static constexpr T quiet_NaN() {
    return T(NAN);
  }

 private:
  static constexpr T by_type(float for_float, float for_half, float for_bfloat) {
    return T(is_same_v<T, float> ? for_float : is_same_v<T, half> ? for_half : for_bfloat);
  }
};

template <typename T, size_t N>
struct array {
  T elements[N];

  MSL_METHOD(auto& operator[], self.elements[index], size_t index)
  MSL_METHOD(auto* data, &self.elements[0])

  static constexpr size_t size() {
    return N;
  }
};

}  // namespace metal
