// Kernels on the CPU. Whatever makes a thread wait is a call into the executor in native/.
#pragma once

#include "abi.h"

// A checked kernel usually runs once, on a small problem, so the time to build it counts most.
#ifdef MSL_CHECKED
#define METAL_FUNC inline
#else
#define METAL_FUNC inline __attribute__((always_inline))
#endif
#define MSL_UNROLL _Pragma("GCC unroll 4")
#define MSL_LIBM(name) __builtin_##name##f
#define MSL_FAST_EXP __builtin_expf
#define MSL_FAST_EXP2 __builtin_exp2f
#define MSL_FAST_DIVIDE(x, y) ((x) / (y))
#define MSL_NATIVE_CONVERSION(call)

// g++ has the type from version 12 on x86-64, and from 13 on aarch64.
#if defined(__FLT16_MAX__) && !defined(MSL_PORTABLE) && \
    (defined(__x86_64__) || defined(__clang__) || __GNUC__ >= 13)
#define MSL_NATIVE_HALF _Float16
#define MSL_AND_NATIVE_HALF , _Float16
#else
#define MSL_AND_NATIVE_HALF
#endif

#include "no_spaces.h"

// The linker's names for this library's extent. The checker lets a kernel read its own constants.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

#define MSL_KERNEL
#define MSL_REACHED_END() msl_reached_end()
#define MSL_THREAD_LIMIT(limit) (void)msl::thread_limit<limit>

#define MSL_THREADGROUP(name, total_bytes) \
  struct name##_msl_label {                \
    static const char* text() {            \
      return #name;                        \
    }                                      \
  };                                       \
  auto& name = *(name##_msl_type*)msl::array_address<name##_msl_label, sizeof(name##_msl_type)>

#define MSL_ENTRY(...)                                                                          \
  extern "C" __attribute__((visibility("default")))                                             \
  const void* const msl_image[] = {__ehdr_start, _end};                                         \
  extern "C" __attribute__((visibility("default"))) void msl_entry(void* const* buffers,        \
                                                                   const msl::ThreadIds& ids) { \
    __VA_ARGS__                                                                                 \
  }

namespace msl {

// Initialised when the library loads, which is how the executor learns of them.
template <unsigned kLimit>
inline const int thread_limit = msl_declare_thread_limit(kLimit);
template <typename Label, size_t kBytes>
inline void* const array_address = msl_declare_array(Label::text(), kBytes);

METAL_FUNC uint lane() {
  return msl_lane();
}

METAL_FUNC void wait_for_threadgroup(bool orders_memory, Site site) {
  msl_threadgroup_barrier(orders_memory, site);
}

METAL_FUNC void wait_for_simdgroup(bool orders_memory, Site site) {
  msl_simdgroup_barrier(orders_memory, site);
}

METAL_FUNC void require_all_lanes([[maybe_unused]] Site site) {
#ifdef MSL_CHECKED
  msl_require_all_lanes(site);
#endif
}

METAL_FUNC void require(bool holds, const char* otherwise, Site site) {
  if (!holds) {
    msl_fail(otherwise, site);
  }
}

METAL_FUNC GroupFacts group_facts() {
  return msl_group_facts();
}

METAL_FUNC void enter_scope(uint simdgroups, Site site) {
  msl_enter_scope(simdgroups, site);
}

METAL_FUNC uint compare_and_swap(const volatile void* address, uint expected, uint desired) {
  return msl_compare_and_swap(address, expected, desired);
}

struct Spare {};

template <typename A, typename B>
METAL_FUNC Pair multiply_accumulate(A a, B b, Pair c, Spare, Site site) {
  const PackedPair sum = msl_multiply_accumulate(PackedPair{float(a.x), float(a.y)},
                                                 PackedPair{float(b.x), float(b.y)},
                                                 PackedPair{c.first, c.second}, site);
  return {sum[0], sum[1]};
}

template <typename T>
METAL_FUNC uint send(T value, Site site) {
  Message message = {};
  __builtin_memcpy(&message, &value, sizeof(T));
  return msl_exchange(message, site);
}

template <typename T>
METAL_FUNC T receive(uint source) {
  const Message message = msl_message_from(source);
  T value;
  __builtin_memcpy((void*)&value, &message, sizeof(T));
  return value;
}

template <typename T>
METAL_FUNC T from_lane(T value, uint source, Site site) {
  send(value, site);
  return receive<T>(source);
}

template <typename T, typename Combine>
T reduce(T value, Combine combine, Site site) {
  uint lanes = send(value, site);
  T result = receive<T>(__builtin_ctz(lanes));
  while ((lanes &= lanes - 1) != 0) {
    result = combine(result, receive<T>(__builtin_ctz(lanes)));
  }
  return result;
}

METAL_FUNC uint ballot(bool vote, Site site) {
  return reduce(uint(vote) << lane(), [](uint a, uint b) { return a | b; }, site);
}

}  // namespace msl
