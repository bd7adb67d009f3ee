// A compiled kernel, and one launch of it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "../include/abi.h"

#define SIM_EXPORT extern "C" __attribute__((visibility("default")))

namespace sim {

constexpr unsigned kMaxBuffers = 31;
constexpr unsigned kMaxThreads = 1024;
constexpr unsigned kLanes = 32;
constexpr size_t kMaxThreadgroupBytes = 32 * 1024;

template <typename... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Addresses that nothing else has, backed by memory only where they are touched.
char* reserve_addresses(size_t bytes);

struct BufferParameter {
  std::string name;
  unsigned slot;
  bool writable;
  bool in_constant_space;
  bool optional;
};

struct ThreadgroupArray {
  std::string name;
  char* address;
  size_t bytes;
};

struct Kernel {
  std::string name;
  bool checked = false;
  void (*entry)(void* const* buffers, const msl::ThreadIds& ids) = nullptr;
  const char* image_begin = nullptr;
  const char* image_end = nullptr;
  std::optional<unsigned> thread_limit;
  std::vector<BufferParameter> parameters;
  std::vector<ThreadgroupArray> arrays;

  size_t threadgroup_bytes() const;
};

// Threadgroup arrays lie far apart in one region, so that an overrun never lands in another.
struct ThreadgroupRegion {
  static constexpr size_t kSpacing = size_t(1) << 24;
  static constexpr size_t kMaxArrays = 64;

  static char* begin();
};

// Call it on the queue. Loading a path again gives the same kernel.
Kernel& load_kernel(const std::string& path);

// A tensor, or parameter bytes.
struct Binding {
  char* address = nullptr;
  int64_t element_bytes = 1;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  // From its first byte to its last.
  size_t span() const;
};

using Extent = std::array<uint64_t, 3>;

struct Launch {
  const Kernel* kernel;
  std::array<std::optional<Binding>, kMaxBuffers> bindings;
  Extent threads;
  Extent group_size;
};

}  // namespace sim
