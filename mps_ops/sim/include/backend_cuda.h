// Kernels on an NVIDIA GPU: a threadgroup is a one-dimensional block, and a simdgroup is a warp.
// Macros: MSL_GROUP_X, _Y and _Z, MSL_USES_MATRICES, MSL_WIDENS_PRODUCTS, MSL_ENTRY_PARAMETERS and
// MSL_ENTRY_BUFFERS.
#pragma once

#include "abi.h"

#define METAL_FUNC __forceinline__
#define MSL_UNROLL _Pragma("unroll")
#define MSL_LIBM(name) ::name##f
#define MSL_FAST_EXP(x) msl::flushing_exp2((x) * 1.44269504f)
#define MSL_FAST_EXP2 msl::flushing_exp2
#define MSL_FAST_DIVIDE msl::flushing_divide
#define MSL_AND_NATIVE_HALF
#define MSL_NATIVE_CONVERSION(call)         \
  if (!__builtin_is_constant_evaluated()) { \
    return call;                            \
  }

#define MSL_READ_PACKED(Whole, lanes)                             \
  if constexpr (sizeof(*lanes) == 2 && sizeof(Whole) == 8) {      \
    return __builtin_bit_cast(Whole, msl::eight_bytes_at(lanes)); \
  }

namespace msl {

// An Apple GPU loads a packed vector at once. This one can only load the aligned words around it.
METAL_FUNC unsigned long eight_bytes_at(const void* address) {
  const unsigned skew = (unsigned long)address % 4;
  const unsigned* words = (const unsigned*)((const char*)address - skew);
  const unsigned low = __funnelshift_r(words[0], words[1], 8 * skew);
  const unsigned high = __funnelshift_r(words[1], skew ? words[2] : 0, 8 * skew);
  return (unsigned long)high << 32 | low;
}

// Metal's fast functions flush denormals. CUDA's own spend several instructions on keeping them.
METAL_FUNC float flushing_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

METAL_FUNC float flushing_divide(float x, float y) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(y));
  return x * y;
}

METAL_FUNC float widen_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

METAL_FUNC unsigned short round_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

METAL_FUNC unsigned short round_to_bfloat(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

}  // namespace msl

#include "no_spaces.h"

#define MSL_GROUP_THREADS (MSL_GROUP_X * MSL_GROUP_Y * MSL_GROUP_Z)

#define MSL_KERNEL METAL_FUNC
#define MSL_REACHED_END()
#define MSL_THREAD_LIMIT(limit) static_assert(MSL_GROUP_THREADS <= limit, "too many threads")
#define MSL_THREADGROUP(name, total_bytes) __shared__ __align__(16) name##_msl_type name

// Small parameter blocks travel with the launch, as Metal's setBytes does, into constant memory.
#define MSL_ENTRY(...)                                            \
  extern "C" __global__ void __launch_bounds__(MSL_GROUP_THREADS) \
      msl_entry(MSL_ENTRY_PARAMETERS) {                           \
    void* const buffers[] = {MSL_ENTRY_BUFFERS};                  \
    const msl::ThreadIds ids = msl::thread_ids();                 \
    __VA_ARGS__                                                   \
  }

namespace msl {

template <int kSize>
struct alignas(16) Bytes {
  char data[kSize];
};

// A kernel that uses matrices sees its lanes renamed, so that Apple's fragment layout is NVIDIA's.
METAL_FUNC uint lane() {
  const uint real = threadIdx.x % 32;
  return MSL_USES_MATRICES ? (real & 17) | (real >> 1 & 6) | (real << 2 & 8) : real;
}

METAL_FUNC uint real_lane(uint lane) {
  return MSL_USES_MATRICES ? (lane & 17) | (lane << 1 & 12) | (lane >> 2 & 2) : lane;
}

METAL_FUNC ThreadIds thread_ids() {
  const uint index = threadIdx.x / 32 * 32 + lane();
  const Triple size = {MSL_GROUP_X, MSL_GROUP_Y, MSL_GROUP_Z};
  const Triple local = {index % size.x, index / size.x % size.y, index / (size.x * size.y)};
  const uint simdgroups = (MSL_GROUP_THREADS + 31) / 32;
  return {
      .thread_position_in_grid = {blockIdx.x * size.x + local.x, blockIdx.y * size.y + local.y,
                                  blockIdx.z * size.z + local.z},
      .thread_position_in_threadgroup = local,
      .threadgroup_position_in_grid = {blockIdx.x, blockIdx.y, blockIdx.z},
      .threads_per_grid = {gridDim.x * size.x, gridDim.y * size.y, gridDim.z * size.z},
      .threads_per_threadgroup = size,
      .dispatch_threads_per_threadgroup = size,
      .threadgroups_per_grid = {gridDim.x, gridDim.y, gridDim.z},
      .thread_index_in_threadgroup = index,
      .thread_index_in_simdgroup = lane(),
      .simdgroup_index_in_threadgroup = threadIdx.x / 32,
      .simdgroups_per_threadgroup = simdgroups,
      .dispatch_simdgroups_per_threadgroup = simdgroups,
      .threads_per_simdgroup = 32,
      .thread_execution_width = 32,
  };
}

METAL_FUNC void wait_for_threadgroup(bool, Site) {
  __syncthreads();
}

METAL_FUNC void wait_for_simdgroup(bool orders_memory, Site) {
  if (orders_memory) {
    __syncwarp();
  }
}

METAL_FUNC void require_all_lanes(Site) {}

METAL_FUNC uint compare_and_swap(const volatile void* address, uint expected, uint desired) {
  return atomicCAS((uint*)address, expected, desired);
}

// These three need every lane of the warp.

template <typename T>
METAL_FUNC T from_lane(T value, uint source, Site) {
  uint words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  MSL_UNROLL
  for (uint& word : words) {
    word = __shfl_sync(~0u, word, real_lane(source));
  }
  memcpy(&value, words, sizeof(T));
  return value;
}

template <typename T, typename Combine>
METAL_FUNC T reduce(T value, Combine combine, Site site) {
  MSL_UNROLL
  for (uint distance = 16; distance > 0; distance /= 2) {
    value = combine(value, from_lane(value, lane() ^ distance, site));
  }
  return value;
}

METAL_FUNC uint ballot(bool vote, Site) {
  return __reduce_or_sync(~0u, uint(vote) << lane());
}

// NVIDIA's instruction is 16 x 8 x 8, so half of its rows are spare, and it wants b transposed.

// The spare rows of a sum, which nothing reads. Kept with the matrix, so that no product moves
// them.
struct Spare {
  float first = 0.0f;
  float second = 0.0f;
};

METAL_FUNC uint transpose(uint pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair) : "r"(pair));
  return pair;
}

// a's spare rows are left unset, which saves the moves that would keep zeros beside it.
#define MSL_PRODUCT_16(type)                                                     \
  asm("{.reg .b32 unset; mma.sync.aligned.m16n8k8.row.col.f32." type "." type    \
      ".f32 {%0, %1, %2, %3}, {%4, unset}, {%5}, {%0, %1, %2, %3};}"             \
      : "+f"(sum.first), "+f"(sum.second), "+f"(spare.first), "+f"(spare.second) \
      : "r"(as_type<uint>(a)), "r"(transpose(as_type<uint>(b))))

// A float as a tf32 and what that leaves over.
struct Split {
  uint high;
  uint low;

  METAL_FUNC explicit Split(uint bits)
      : high(bits & 0xffffe000), low(as_type<uint>(as_type<float>(bits) - as_type<float>(high))) {}
};

METAL_FUNC void product_tf32(Pair& of_high, Pair& of_low, Split a0, Split a1, uint b0, uint b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(of_high.first), "+f"(of_high.second), "+f"(of_low.first), "+f"(of_low.second)
      : "r"(a0.high), "r"(a0.low), "r"(a1.high), "r"(a1.low), "r"(b0), "r"(b1));
}

template <typename A, typename B>
METAL_FUNC Pair multiply_accumulate(A a, B b, Pair sum, Spare& spare, Site) {
  using T = decltype(A::x);
  constexpr bool kIsNarrow = kSame<A, B> && !MSL_WIDENS_PRODUCTS;
  if constexpr (kIsNarrow && kSame<T, half>) {
    MSL_PRODUCT_16("f16");
  } else if constexpr (kIsNarrow && kSame<T, bfloat>) {
    MSL_PRODUCT_16("bf16");
  } else {
    // Two products give nearly float's precision, as a's remainder rides in the spare rows.
    const uint x = as_type<uint>(float(b.x));
    const uint y = as_type<uint>(float(b.y));
    const uint low_halves = transpose(__byte_perm(x, y, 0x5410));
    const uint high_halves = transpose(__byte_perm(x, y, 0x7632));
    const Split b0(__byte_perm(low_halves, high_halves, 0x5410));
    const Split b1(__byte_perm(low_halves, high_halves, 0x7632));
    const Split a0(as_type<uint>(float(a.x)));
    const Split a1(as_type<uint>(float(a.y)));
    Pair high = {};
    Pair low = {};
    product_tf32(high, low, a0, a1, b0.low, b1.low);
    product_tf32(high, low, a0, a1, b0.high, b1.high);
    sum.first += high.first + low.first;
    sum.second += high.second + low.second;
  }
  return sum;
}

}  // namespace msl
