#include "operators.h"

#include <atomic>
#include <stdexcept>
#include <utility>

#include "call.h"
#include "launcher.h"
#include "plan_cache.h"
#include "torch_abi.h"

namespace mps_ops {
namespace {

struct Operator {
  Signature signature;
  Planner planner;
};

constexpr size_t kMaxOperators = 64;

// Never freed: they refer to Python objects.
std::array<const Operator*, kMaxOperators> operators;
std::atomic<const Observer*> observer;
std::atomic<const ErrorSources*> error_sources;

std::atomic<bool> observing_launches;
std::atomic<int64_t> current_override_id;

OwnedTensor allocate(const Allocation& allocation) {
  AtenTensorHandle tensor = nullptr;
  const AOTITorchError code = aoti_torch_empty_strided(
      allocation.sizes.size(), allocation.sizes.data(), allocation.strides.data(), allocation.dtype,
      aoti_torch_device_type_mps(), 0, &tensor);
  if (code != AOTI_TORCH_SUCCESS && error_sources != nullptr) {
    error_sources.load()->of_allocation(allocation);
  }
  AbiLibrary::torch().check(code, "allocation");
  return OwnedTensor(tensor);
}

void call_stock(const std::string& name, StableIValue* stack) {
  const AOTITorchError code = torch_call_dispatcher(name.c_str(), "", stack, TORCH_TARGET_VERSION);
  if (code != AOTI_TORCH_SUCCESS && error_sources != nullptr) {
    error_sources.load()->of_stock_call();
  }
  AbiLibrary::torch().check(code, name.c_str());
}

// Returns the plan's allocations.
std::vector<OwnedTensor> execute(const Plan& plan, Call& call) {
  std::vector<AtenTensorHandle>& slots = call.tensors();
  std::vector<OwnedTensor> allocated;
  allocated.reserve(plan.allocations.size());
  for (const Allocation& allocation : plan.allocations) {
    allocated.push_back(allocate(allocation));
    slots.push_back(allocated.back().get());
  }
  for (const Launch& step : plan.launches) {
    launch(step, slots, call.floats());
  }
  return allocated;
}

void run(size_t index, StableIValue* stack) {
  const Operator& op = *operators[index];
  PlanCache::Entry plan;
  std::vector<OwnedTensor> allocated;
  Slot first_allocation = 0;
  {
    Call call(op.signature, stack);
    plan =
        PlanCache::instance().find_or_plan(call.read_key(index, current_override_id), op.planner);

    const std::string& stock = plan->stock_operator;
    if (observer != nullptr && (observing_launches || !stock.empty())) {
      (*observer)(plan->note);
    }
    if (!stock.empty()) {
      call.disown();
      call_stock(stock, stack);
      return;
    }
    first_allocation = call.tensors().size();
    allocated = execute(*plan, call);
  }

  // The results overwrite the arguments, which are freed by now.
  StableListHandle list = nullptr;
  if (plan->returns_list) {
    CHECK_TORCH(torch_new_list_reserve_size(plan->results.size(), &list));
    stack[0] = reinterpret_cast<StableIValue>(list);
  }
  for (size_t i = 0; i < plan->results.size(); ++i) {
    OwnedTensor& result = allocated.at(plan->results[i] - first_allocation);
    const auto value = reinterpret_cast<StableIValue>(result.release());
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

void set_observer(Observer function) {
  observer = new Observer(std::move(function));
}

void set_error_sources(ErrorSources sources) {
  error_sources = new ErrorSources(std::move(sources));
}

void observe_launches(bool on) {
  observing_launches = on;
}

}  // namespace mps_ops
