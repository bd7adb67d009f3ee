// What one call does, as plain data. It holds no Python object, so any thread may free it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace mps_ops {

// Tensors live in numbered slots: the call's tensors in order, then the plan's allocations.
using Slot = size_t;

struct Allocation {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int32_t dtype;
};

struct Launch {
  uintptr_t kernel;           // from compile_kernel()
  std::vector<Slot> buffers;  // bound from index 0
  std::string operands;       // a generated program's, if there is one; bound after the buffers
  // Which of the call's floats goes at which byte of `operands`.
  std::vector<std::pair<size_t, size_t>> floats;
  std::string parameters;  // bound last
  std::array<uint64_t, 3> threads;
  std::array<uint64_t, 3> group_size;
};

struct Plan {
  std::vector<Allocation> allocations;
  std::vector<Launch> launches;
  std::vector<Slot> results;
  bool returns_list = false;
  // If not empty, the operator with the same signature that takes the whole call instead.
  std::string stock_operator;
  // For the observer. Opaque here.
  std::string note;
};

// A planner sees the key and nothing else, so a plan cannot depend on a fact that the key lacks.
using Planner = std::function<Plan(const std::string& key)>;

}  // namespace mps_ops
