#include "operators.h"

#include <atomic>
#include <stdexcept>
#include <utility>

#include "call.h"
#include "plan_cache.h"
#include "replay.h"
#include "torch_abi.h"

namespace mps_ops {
namespace {

struct Operator {
  Signature signature;
  Planner planner;
};

constexpr size_t kMaxOperators = 64;

// These are never freed, because they refer to Python objects.
std::array<const Operator*, kMaxOperators> operators;

std::atomic<int64_t> current_override_id;

void run(size_t index, StableIValue* stack) {
  const Operator& op = *operators[index];
  PlanCache::Entry plan;
  std::vector<AtenTensorHandle> results;
  {
    Call call(op.signature, stack);
    plan =
        PlanCache::instance().find_or_plan(call.read_key(index, current_override_id), op.planner);
    results = replay(*plan, call.values());
  }

  // The results overwrite the arguments, which are freed by now.
  StableListHandle list = nullptr;
  if (plan->returns_list) {
    CHECK_TORCH(torch_new_list_reserve_size(results.size(), &list));
    stack[0] = reinterpret_cast<StableIValue>(list);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const auto value = reinterpret_cast<StableIValue>(results[i]);
    if (list != nullptr) {
      CHECK_TORCH(torch_list_push_back(list, value));
    } else {
      stack[i] = value;
    }
  }
}

// A boxed kernel is not told which operator it serves, so each gets a numbered entry point.
using BoxedKernel = void (*)(StableIValue* stack, uint64_t arguments, uint64_t results);

template <size_t... kIndex>
constexpr std::array<BoxedKernel, kMaxOperators> entry_points(std::index_sequence<kIndex...>) {
  return {[](StableIValue* stack, uint64_t, uint64_t) {
    run(kIndex, stack);
  }...};
}

}  // namespace

void define_operator(const std::string& schema) {
  static TorchLibraryHandle library = nullptr;
  if (library == nullptr) {
    CHECK_TORCH(aoti_torch_library_init_fragment("mps_ops", __FILE__, __LINE__, &library));
  }
  CHECK_TORCH(aoti_torch_library_def(library, schema.c_str()));
}

void implement_operator(const std::string& name, Signature signature, Planner planner) {
  static constexpr auto kEntryPoints = entry_points(std::make_index_sequence<kMaxOperators>());
  static TorchLibraryHandle library = nullptr;
  static size_t count = 0;
  if (count == kMaxOperators) {
    throw std::length_error("mps_ops: no entry point is left for " + name);
  }
  if (library == nullptr) {
    CHECK_TORCH(aoti_torch_library_init_impl("mps_ops", "MPS", __FILE__, __LINE__, &library));
  }
  operators[count] = new Operator{std::move(signature), std::move(planner)};
  CHECK_TORCH(torch_library_impl(library, name.c_str(), kEntryPoints[count], TORCH_TARGET_VERSION));
  ++count;
}

void set_override_id(int64_t override_id) {
  current_override_id = override_id;
}

}  // namespace mps_ops
