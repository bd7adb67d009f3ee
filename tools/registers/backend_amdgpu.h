// Kernels for clang's AMDGPU back end, which only allocates their registers: nothing here runs.
// A simdgroup is a wave of 32. What only an Apple GPU can do is a comment in the assembly, whose
// operands take the registers that they would take there.
#pragma once

#pragma clang force_cuda_host_device begin

#include "abi.h"

#define METAL_FUNC inline __attribute__((always_inline))
#define MSL_UNROLL _Pragma("unroll")
#define MSL_LIBM(name) msl::libm::name
#define MSL_FAST_EXP(x) __builtin_amdgcn_exp2f((x) * 1.44269504f)
#define MSL_FAST_EXP2 __builtin_amdgcn_exp2f
#define MSL_FAST_DIVIDE(x, y) ((x) * __builtin_amdgcn_rcpf(y))
#define MSL_NATIVE_CONVERSION(call)
#define MSL_NATIVE_HALF _Float16
#define MSL_AND_NATIVE_HALF , _Float16

#include "no_spaces.h"

#define MSL_KERNEL METAL_FUNC
#define MSL_REACHED_END()
#define MSL_THREAD_LIMIT(limit) asm volatile("; ThreadLimit: %0" : : "i"(limit))
#define MSL_THREADGROUP(name, total_bytes) \
  static __attribute__((shared, aligned(16))) name##_msl_type name

#define MSL_ENTRY(...)                                                                    \
  _Pragma("clang force_cuda_host_device end") extern "C" __attribute__((                  \
      global, amdgpu_flat_work_group_size(1, 1024), amdgpu_num_vgpr(MSL_REGISTERS))) void \
  msl_entry(MSL_ENTRY_PARAMETERS, const msl::ThreadIds* __restrict__ shared_ids) {        \
    void* const buffers[] = {MSL_ENTRY_BUFFERS};                                          \
    const msl::ThreadIds ids = msl::thread_ids(*shared_ids);                              \
    __VA_ARGS__                                                                           \
  }                                                                                       \
  _Pragma("clang force_cuda_host_device begin")

namespace msl {

namespace libm {

#define MSL_BUILTIN(name)                   \
  template <typename... Arguments>          \
  METAL_FUNC float name(Arguments... all) { \
    return __builtin_##name##f(all...);     \
  }
MSL_BUILTIN(ceil)
MSL_BUILTIN(copysign)
MSL_BUILTIN(cos)
MSL_BUILTIN(exp)
MSL_BUILTIN(exp2)
MSL_BUILTIN(fabs)
MSL_BUILTIN(floor)
MSL_BUILTIN(fma)
MSL_BUILTIN(fmax)
MSL_BUILTIN(fmin)
MSL_BUILTIN(fmod)
MSL_BUILTIN(frexp)
MSL_BUILTIN(ldexp)
MSL_BUILTIN(log)
MSL_BUILTIN(log10)
MSL_BUILTIN(log2)
MSL_BUILTIN(rint)
MSL_BUILTIN(round)
MSL_BUILTIN(sin)
MSL_BUILTIN(sqrt)
MSL_BUILTIN(trunc)
#undef MSL_BUILTIN

// The back end has no code for these, so their few temporaries go uncounted.
#define MSL_OPAQUE(name)                           \
  METAL_FUNC float name(float x, float y = 0.0f) { \
    asm("; " #name : "+v"(x) : "v"(y));            \
    return x;                                      \
  }
MSL_OPAQUE(acos)
MSL_OPAQUE(acosh)
MSL_OPAQUE(asin)
MSL_OPAQUE(asinh)
MSL_OPAQUE(atan)
MSL_OPAQUE(atan2)
MSL_OPAQUE(atanh)
MSL_OPAQUE(cosh)
MSL_OPAQUE(fdim)
MSL_OPAQUE(pow)
MSL_OPAQUE(sinh)
MSL_OPAQUE(tan)
MSL_OPAQUE(tanh)
#undef MSL_OPAQUE

}  // namespace libm

METAL_FUNC uint lane() {
  return __builtin_amdgcn_mbcnt_lo(~0u, 0);
}

// Returns a value of which the compiler knows only that it differs from thread to thread.
METAL_FUNC uint of_this_thread() {
  uint value;
  asm volatile("; position" : "=v"(value));
  return value;
}

// Sizes are the same for all threads, so they stay in uniform registers, as on an Apple GPU.
METAL_FUNC ThreadIds thread_ids(ThreadIds ids) {
  ids.thread_position_in_grid = {of_this_thread(), of_this_thread(), of_this_thread()};
  ids.thread_position_in_threadgroup = {of_this_thread(), of_this_thread(), of_this_thread()};
  ids.thread_index_in_threadgroup = of_this_thread() % 1024;
  ids.simdgroup_index_in_threadgroup = of_this_thread() % 32;
  ids.thread_index_in_simdgroup = lane();
  ids.threads_per_simdgroup = 32;
  ids.thread_execution_width = 32;
  return ids;
}

METAL_FUNC void wait_for_threadgroup(bool, Site) {
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
  __builtin_amdgcn_s_barrier();
}

METAL_FUNC void wait_for_simdgroup(bool, Site) {
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "wavefront");
}

METAL_FUNC void require_all_lanes(Site) {}

METAL_FUNC uint compare_and_swap(const volatile void* address, uint expected, uint desired) {
  return __sync_val_compare_and_swap((uint*)address, expected, desired);
}

template <typename T>
METAL_FUNC T from_lane(T value, uint source, Site) {
  uint words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  MSL_UNROLL
  for (uint& word : words) {
    word = __builtin_amdgcn_ds_bpermute(source, word);
  }
  __builtin_memcpy(&value, words, sizeof(T));
  return value;
}

// An Apple GPU reduces in one instruction, which holds no lane's number.
template <typename T, typename Combine>
METAL_FUNC T reduce(T value, Combine combine, Site site) {
  return combine(value, from_lane(value, 0, site));
}

METAL_FUNC uint ballot(bool vote, Site) {
  return __builtin_amdgcn_ballot_w32(vote);
}

struct Spare {};

// A lane's two elements take one register if they are 16-bit, and otherwise two.
template <typename Elements>
METAL_FUNC auto in_registers(Elements elements) {
  if constexpr (sizeof(Elements) == 4) {
    return as_type<uint>(elements);
  } else {
    return as_type<PackedPair>(elements);
  }
}

template <typename A, typename B>
METAL_FUNC Pair multiply_accumulate(A a, B b, Pair sum, Spare&, Site) {
  asm("; product" : "+v"(sum.first), "+v"(sum.second) : "v"(in_registers(a)), "v"(in_registers(b)));
  return sum;
}

}  // namespace msl
