// What a kernel compiled for the CPU and the executor in native/ agree on.
#pragma once

namespace msl {

struct Triple {
  unsigned x;
  unsigned y;
  unsigned z;
};

// Named as Metal's attributes are.
struct ThreadIds {
  Triple thread_position_in_grid;
  Triple thread_position_in_threadgroup;
  Triple threadgroup_position_in_grid;
  Triple threads_per_grid;
  Triple threads_per_threadgroup;
  Triple dispatch_threads_per_threadgroup;
  Triple threadgroups_per_grid;
  unsigned thread_index_in_threadgroup;
  unsigned thread_index_in_simdgroup;
  unsigned simdgroup_index_in_threadgroup;
  unsigned simdgroups_per_threadgroup;
  unsigned dispatch_simdgroups_per_threadgroup;
  unsigned threads_per_simdgroup;
  unsigned thread_execution_width;
};

// Where a barrier or a simdgroup function is called. As a default argument, it is the caller's.
struct Site {
  const char* file;
  int line;

#ifdef __CUDACC_RTC__
  static constexpr Site here() {
    return {};
  }
#else
  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
#endif
};

// A lane's two elements of an 8 x 8 matrix, on Apple's GPUs.
struct Pair {
  float first;
  float second;
};

constexpr unsigned fragment_row(unsigned lane) {
  return (lane >> 2 & 4) | (lane >> 1 & 3);
}

constexpr unsigned fragment_column(unsigned lane) {
  return (lane >> 1 & 4) | (lane << 1 & 2);
}

struct GroupFacts {
  unsigned thread_index;
  unsigned serial;  // counts the threadgroups that have run, from 1
};

// Room for any value that lanes may exchange.
struct Message {
  unsigned long low;
  unsigned long high;
};

}  // namespace msl

#ifndef __CUDACC_RTC__
namespace msl {
using PackedPair = float __attribute__((vector_size(8)));  // stays in one register
}

#pragma GCC visibility push(default)
extern "C" {

// Called while a kernel's library loads.
void* msl_declare_array(const char* name, unsigned long bytes);
int msl_declare_thread_limit(unsigned limit);

__attribute__((const)) unsigned msl_lane();
void msl_threadgroup_barrier(bool orders_memory, msl::Site site);
void msl_simdgroup_barrier(bool orders_memory, msl::Site site);
void msl_require_all_lanes(msl::Site site);
msl::PackedPair msl_multiply_accumulate(msl::PackedPair a, msl::PackedPair b, msl::PackedPair c,
                                        msl::Site site);
void msl_reached_end();
msl::GroupFacts msl_group_facts();
void msl_enter_scope(unsigned simdgroups, msl::Site site);
[[noreturn]] void msl_fail(const char* reason, msl::Site site);

// Returns the lanes that took part. Their messages can be read until the caller next waits.
unsigned msl_exchange(msl::Message mine, msl::Site site);
msl::Message msl_message_from(unsigned lane);

// Returns what it found.
unsigned msl_compare_and_swap(const volatile void* address, unsigned expected, unsigned desired);
}
#pragma GCC visibility pop
#endif
