// What one call does, as plain data. It holds no Python object, so any thread may free it.
// mps_ops/runtime/plan.py describes the steps, and mps_ops/runtime/native.py converts them.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace mps_ops {

// Tensors live in numbered slots. The call's own come first, and the steps fill the rest.
using Slot = size_t;

struct Layout {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int32_t dtype;
};

// The inclusive bounds of one of the call's run-time ints.
struct RuntimeInt {
  size_t position;
  int64_t low;
  int64_t high;
  std::string name;
};

// Writes base + scale * (a run-time int) into a kernel's parameters, as 32 bits.
struct Patch {
  size_t position;
  size_t byte_offset;
  int64_t scale;
  int64_t base;
};

struct Params {
  std::string packed;
  std::vector<std::pair<size_t, size_t>> floats;  // a float's position, and its byte offset
  std::vector<Patch> patches;
};

struct Allocate {
  Slot slot;
  Layout layout;
};

struct View {
  Slot slot;
  Slot base;
  Layout layout;
  int64_t offset;  // in elements, from the base's first
};

struct Launch {
  uintptr_t kernel;           // from compile_kernel()
  std::vector<Slot> buffers;  // bound from index 0
  Params program_params;      // bound next, if the kernel has a generated program
  Params params;              // bound last
  std::array<uint64_t, 3> threads;
  std::array<uint64_t, 3> group_size;
  std::string note;  // for the observer
};

// The kind is a letter of call.h. For "T", "f" and "r" the word is a slot or a position. For "i"
// it is the boxed value itself: an int, a bool, a float's bits, or 0 for None.
struct Argument {
  char kind;
  int64_t word;
  std::string text;
  std::vector<Argument> items;
};

struct CallAten {
  std::string name;
  std::string overload;
  std::vector<Argument> arguments;
  std::vector<Slot> results;
  std::vector<Layout> layouts;  // of the results, if later steps rely on them
  bool returns_list;
  std::string note;  // for the observer
};

struct Free {
  Slot slot;
};

using Step = std::variant<Allocate, View, Launch, CallAten, Free>;

struct Plan {
  std::vector<Step> steps;
  std::vector<Slot> results;
  std::vector<RuntimeInt> runtime_ints;
  size_t slot_count = 0;
  bool returns_list = false;
};

// A planner sees the key and nothing else, so a plan cannot depend on a fact that the key lacks.
using Planner = std::function<Plan(const std::string& key)>;

}  // namespace mps_ops
