// For clang's strict pass. Address spaces are real types here, and nothing ever executes.
#pragma once

#include "abi.h"

#define MSL_CONSTANT_SPACE __attribute__((address_space(2)))
#define device __attribute__((address_space(1)))
#define constant const MSL_CONSTANT_SPACE
#define threadgroup __attribute__((address_space(3)))
#define thread

#define METAL_FUNC inline
#define MSL_UNROLL
#define MSL_LIBM(name) __builtin_##name##f
#define MSL_FAST_EXP __builtin_expf
#define MSL_FAST_EXP2 __builtin_exp2f
#define MSL_FAST_DIVIDE(x, y) ((x) / (y))
#define MSL_NATIVE_CONVERSION(call)
#define MSL_NATIVE_HALF _Float16
#define MSL_AND_NATIVE_HALF , _Float16

#define MSL_FOR_OTHER_SPACES(macro) macro(device) macro(MSL_CONSTANT_SPACE) macro(threadgroup)

// Metal's vectors and bfloat are built in, and so copy freely. Ours are classes, and must say so.
#define MSL_COPIES_FROM(space, Type) \
  template <msl::OneOf<Type> Same>   \
  constexpr Type(space const Same&) : Type() {}
#define MSL_COPIES_TO(space, Type) \
  template <typename = void>       \
  space Type& operator=(this space Type& self, Type value);
#define MSL_COPIES_ACROSS_SPACES(Type)      \
  MSL_COPIES_FROM(device, Type)             \
  MSL_COPIES_FROM(MSL_CONSTANT_SPACE, Type) \
  MSL_COPIES_FROM(threadgroup, Type)        \
  MSL_COPIES_TO(, Type)                     \
  MSL_COPIES_TO(device, Type)               \
  MSL_COPIES_TO(threadgroup, Type)

#define MSL_METHOD(declaration, value, ...)                            \
  template <typename Self>                                             \
  constexpr declaration(this Self&& self __VA_OPT__(, ) __VA_ARGS__) { \
    return value;                                                      \
  }
#define MSL_TEMPLATE_METHOD(parameters, declaration, value) \
  template <parameters, typename Self>                      \
  constexpr declaration(this Self&& self) {                 \
    return value;                                           \
  }

#define MSL_KERNEL
#define MSL_REACHED_END()
#define MSL_THREAD_LIMIT(limit)                                                      \
  static_assert(limit >= 1 && limit <= 1024, "a threadgroup has 1 to 1024 threads"); \
  static_assert(limit > 32 || !MSL_PEDANTIC, "Apple miscompiles under a limit of 32 threads")
#define MSL_THREADGROUP(name, total_bytes)                                                 \
  static_assert(total_bytes <= 32768, "a kernel has 32 KB of threadgroup memory at most"); \
  auto& name = *msl::somewhere<name##_msl_type>()
#define MSL_ENTRY(number, ...)                                               \
  void msl_entry_##number(void* const* buffers, const msl::ThreadIds& ids) { \
    __VA_ARGS__                                                              \
  }

#include "scalars.h"

namespace msl {

template <typename T>
inline constexpr int kSpace = 0;
template <typename T>
inline constexpr int kSpace<device T> = 1;
template <typename T>
inline constexpr int kSpace<MSL_CONSTANT_SPACE T> = 2;
template <typename T>
inline constexpr int kSpace<threadgroup T> = 3;

template <typename T>
inline constexpr bool kIsBufferSpace = kSpace<T> == 1 || kSpace<T> == 2;

template <typename Qualified, typename T>
concept SharedMemoryOf =
    kSame<Plain<Qualified>, T> && (kSpace<Qualified> == 1 || kSpace<Qualified> == 3);

// The translator routes every C-style pointer cast through this.
template <typename Pointer>
struct WithinSpace;

template <typename To>
struct WithinSpace<To*> {
  template <typename From>
  constexpr WithinSpace(From* pointer) {
    static_assert(kSpace<From> == kSpace<To>, "a cast cannot change the address space");
  }
  constexpr WithinSpace(decltype(nullptr)) {}
  template <Integer Address>
  constexpr WithinSpace(Address) {}
  operator To*() const;
};

template <typename T>
T* somewhere();

uint lane();
void wait_for_threadgroup(bool orders_memory, Site site);
void wait_for_simdgroup(bool orders_memory, Site site);
void require_all_lanes(Site site);
void require(bool holds, const char* otherwise, Site site);
GroupFacts group_facts();
void enter_scope(uint simdgroups, Site site);
uint compare_and_swap(const volatile void* address, uint expected, uint desired);
uint ballot(bool vote, Site site);

struct Spare {};

template <typename A, typename B>
Pair multiply_accumulate(A a, B b, Pair c, Spare, Site site);

template <typename T>
T from_lane(T value, uint source, Site site);

template <typename T, typename Combine>
T reduce(T value, Combine combine, Site) {
  return combine(value, value);
}

}  // namespace msl
