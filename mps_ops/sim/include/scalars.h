// Metal's scalar types. No file here includes a system header, so g++, clang and NVRTC all take it.
#pragma once

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using uint64_t = ulong;
using size_t = ulong;
using ptrdiff_t = long;

template <typename To, typename From>
METAL_FUNC constexpr To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of equal size");
  return __builtin_bit_cast(To, from);
}

namespace msl {

template <typename A, typename B>
inline constexpr bool kSame = false;
template <typename A>
inline constexpr bool kSame<A, A> = true;

template <typename T, typename... Options>
concept OneOf = (kSame<T, Options> || ...);

template <typename T>
concept Integer = OneOf<T, bool, char, int8_t, uchar, short, ushort, int, uint, long, ulong,
                        long long, unsigned long long>;

template <typename T>
struct Identity {
  using type = T;
};

template <typename T>
struct WithoutSpace : Identity<T> {};
#define MSL_STRIP(space) \
  template <typename T>  \
  struct WithoutSpace<space T> : Identity<T> {};
MSL_FOR_OTHER_SPACES(MSL_STRIP)
#undef MSL_STRIP

template <typename T>
struct WithoutCv : Identity<T> {};
template <typename T>
struct WithoutCv<const T> : Identity<T> {};
template <typename T>
struct WithoutCv<volatile T> : Identity<T> {};
template <typename T>
struct WithoutCv<const volatile T> : Identity<T> {};

template <typename T>
using Plain = typename WithoutCv<typename WithoutSpace<T>::type>::type;

struct BfloatFormat {
  static constexpr bool kNarrowsImplicitly = false;

  static METAL_FUNC constexpr float widen(ushort bits) {
    return as_type<float>(uint(bits) << 16);
  }
  static METAL_FUNC constexpr ushort round(float value) {
    MSL_NATIVE_CONVERSION(round_to_bfloat(value));
    const uint bits = as_type<uint>(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct HalfFormat {
  static constexpr bool kNarrowsImplicitly = true;

  // Scaling by a power of two moves the exponent's bias, and gets subnormals right as it does.
  static METAL_FUNC constexpr float widen(ushort bits) {
    MSL_NATIVE_CONVERSION(widen_half(bits));
    const uint magnitude = uint(bits & 0x7fff) << 13;
    const uint widened = (bits & 0x7c00) == 0x7c00
                             ? magnitude | 0x7f800000
                             : as_type<uint>(as_type<float>(magnitude) * 0x1p112f);
    return as_type<float>(widened | uint(bits & 0x8000) << 16);
  }
  static METAL_FUNC constexpr ushort round(float value) {
    MSL_NATIVE_CONVERSION(round_to_half(value));
    const uint sign = as_type<uint>(value) >> 16 & 0x8000;
    const uint bits = as_type<uint>(value) & 0x7fffffff;
    const float magnitude = as_type<float>(bits);
    if (value != value) {
      return 0x7e00;
    }
    if (magnitude >= 65520.0f) {
      return sign | 0x7c00;
    }
    if (magnitude < 0x1p-14f) {  // at 0.5, a float's last place is a subnormal half's
      return sign | (as_type<uint>(magnitude + 0.5f) - as_type<uint>(0.5f));
    }
    return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  }
};

// A 16-bit float, for a compiler that lacks the type or converts to it too freely.
template <typename Format>
struct Narrow {
  ushort bits;

  Narrow() = default;
  template <Integer From>
  METAL_FUNC constexpr Narrow(From value) : bits(Format::round(float(value))) {}
  template <OneOf<float MSL_AND_NATIVE_HALF> From>
  METAL_FUNC constexpr explicit(!Format::kNarrowsImplicitly) Narrow(From value)
      : bits(Format::round(float(value))) {}
  template <typename Other>
    requires(!kSame<Other, Format>)
  METAL_FUNC constexpr explicit Narrow(Narrow<Other> value) : bits(Format::round(float(value))) {}
  MSL_COPIES_ACROSS_SPACES(Narrow)

  METAL_FUNC constexpr operator float() const {
    return Format::widen(bits);
  }
#define MSL_WIDEN(space) operator float(this space const Narrow& self);
  MSL_FOR_OTHER_SPACES(MSL_WIDEN)
#undef MSL_WIDEN

  friend METAL_FUNC constexpr Narrow operator-(Narrow value) {
    value.bits ^= 0x8000;
    return value;
  }
};

}  // namespace msl

using bfloat = msl::Narrow<msl::BfloatFormat>;
#ifdef MSL_NATIVE_HALF
using half = MSL_NATIVE_HALF;
#else
using half = msl::Narrow<msl::HalfFormat>;
#endif

namespace msl {

template <typename T>
concept Real = OneOf<T, float, half, bfloat>;
template <typename T>
concept Scalar = Integer<T> || Real<T>;

template <typename T>
inline constexpr bool kIsNarrow = false;
template <typename Format>
inline constexpr bool kIsNarrow<Narrow<Format>> = true;

template <typename T, typename Other>
concept StaysNarrow = kIsNarrow<T> && (kSame<T, Other> || Integer<Other>);
template <typename A, typename B>
concept HalfAndBfloat = OneOf<A, half, bfloat> && OneOf<B, half, bfloat> && !kSame<A, B>;

// With a float, the conversion operator and the built-in arithmetic apply.
#define MSL_ARITHMETIC(op)                                                 \
  template <typename A, typename B>                                        \
    requires StaysNarrow<A, B>                                             \
  METAL_FUNC constexpr A operator op(A a, B b) {                           \
    return A(float(a) op float(b));                                        \
  }                                                                        \
  template <Integer A, typename Format>                                    \
  METAL_FUNC constexpr Narrow<Format> operator op(A a, Narrow<Format> b) { \
    return Narrow<Format>(float(a) op float(b));                           \
  }                                                                        \
  template <typename A, typename B>                                        \
    requires kIsNarrow<Plain<A>>                                           \
  METAL_FUNC constexpr A& operator op## = (A & a, B b) {                   \
    a = Plain<A>(float(a) op float(b));                                    \
    return a;                                                              \
  }                                                                        \
  template <typename A, typename B>                                        \
    requires HalfAndBfloat<A, B>                                           \
  void operator op(A, B) = delete;
MSL_ARITHMETIC(+)
MSL_ARITHMETIC(-)
MSL_ARITHMETIC(*)
MSL_ARITHMETIC(/)
#undef MSL_ARITHMETIC

}  // namespace msl
