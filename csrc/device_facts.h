#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

namespace mps_ops {

struct DeviceFacts {
  std::string name;
  int family;  // 7 for Apple7 (M1) and so on; 0 for anything older
  int cores;   // 0 if the system does not say
  uint64_t max_threads_per_threadgroup;
  uint64_t max_threadgroup_bytes;
  uint64_t max_buffer_bytes;
  std::array<int64_t, 3> macos_version;
  std::string macos_build;
};

// Empty if there is no Metal device. Exists on macOS only.
std::optional<DeviceFacts> read_device_facts();

}  // namespace mps_ops
