#include "replay.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>

#include "call.h"
#include "launcher.h"
#include "torch_abi.h"

namespace mps_ops {
namespace {

// These are never freed, because they refer to Python objects.
std::atomic<const Observer*> observer;
std::atomic<const ErrorSources*> error_sources;

std::atomic<bool> observing_launches;

void observe(const std::string& note) {
  if (observer != nullptr && !note.empty()) {
    (*observer)(note);
  }
}

void check_bounds(const RuntimeInt& bounds, const CallValues& values) {
  const int64_t value = values.ints.at(bounds.position);
  if (value < bounds.low || value > bounds.high) {
    throw std::runtime_error(bounds.name + " must be from " + std::to_string(bounds.low) + " to " +
                             std::to_string(bounds.high) + ", but is " + std::to_string(value));
  }
}

AtenTensorHandle new_handle(AtenTensorHandle tensor) {
  AtenTensorHandle handle = nullptr;
  CHECK_TORCH(aoti_torch_new_tensor_handle(tensor, &handle));
  return handle;
}

// Whether a kernel that was planned for a fresh tensor of this layout can use the tensor.
bool has_layout(AtenTensorHandle tensor, const Layout& layout) {
  const TensorMeta meta(tensor);
  if (meta.device != aoti_torch_device_type_mps() || meta.dtype != layout.dtype ||
      !std::equal(meta.sizes.begin(), meta.sizes.end(), layout.sizes.begin(), layout.sizes.end())) {
    return false;
  }
  bool matches = meta.alignment_bytes() == kLargestAlignmentBytes;
  for (size_t axis = 0; axis < meta.sizes.size(); ++axis) {
    matches &= meta.sizes[axis] == 1 || meta.strides[axis] == layout.strides[axis];
  }
  return matches || meta.span() == 0;
}

// Launches share a command block only while that holds back no more memory than this.
constexpr int64_t kMaxBytesToFree = 1 << 20;

// Each overload of operator() runs one kind of step. No tensor may be allocated inside a command
// block, so launches wait until the allocations between them are done.
class Replay {
 public:
  Replay(CallValues& values, size_t slot_count) : values_(values), owned_(slot_count) {
    values_.slots.resize(std::max(values_.slots.size(), slot_count));
  }

  void operator()(const Allocate& step) {
    const Layout& layout = step.layout;
    AtenTensorHandle tensor = nullptr;
    const AOTITorchError code =
        aoti_torch_empty_strided(layout.sizes.size(), layout.sizes.data(), layout.strides.data(),
                                 layout.dtype, aoti_torch_device_type_mps(), 0, &tensor);
    if (code != AOTI_TORCH_SUCCESS && error_sources != nullptr) {
      error_sources.load()->of_allocation(layout);
    }
    AbiLibrary::torch().check(code, "allocation");
    fill(step.slot, OwnedTensor(tensor));
  }

  void operator()(const View& step) {
    const Layout& layout = step.layout;
    AtenTensorHandle view = nullptr;
    CHECK_TORCH(aoti_torch__reinterpret_tensor(values_.slots.at(step.base), layout.sizes.size(),
                                               layout.sizes.data(), layout.strides.data(),
                                               step.offset, &view));
    fill(step.slot, OwnedTensor(view));
  }

  void operator()(const Launch& step) {
    if (observing_launches) {
      observe(step.note);
    }
    waiting_.push_back(&step);
    if (waiting_.size() == kLaunchesPerCommit) {
      flush();
    }
  }

  void operator()(const CallAten& step) {
    flush();
    observe(step.note);
    std::vector<OwnedTensor> results = call_aten(step);
    if (results.size() != step.results.size()) {
      throw std::runtime_error("mps_ops: " + step.name + " gave " + std::to_string(results.size()) +
                               " results, but its plan has " + std::to_string(step.results.size()));
    }
    for (size_t i = 0; i < results.size(); ++i) {
      if (i < step.layouts.size() && !has_layout(results[i].get(), step.layouts[i])) {
        throw std::runtime_error("mps_ops: result " + std::to_string(i) + " of " + step.name +
                                 " does not have the layout that was planned for it");
      }
      fill(step.results[i], std::move(results[i]));
    }
  }

  // Torch reuses the memory only for later work on the same stream, which runs in order.
  void operator()(const Free& step) {
    to_free_.push_back(step.slot);
    const TensorMeta meta(values_.slots.at(step.slot));
    bytes_to_free_ += meta.span() * meta.itemsize;
    if (waiting_.empty() || bytes_to_free_ > kMaxBytesToFree) {
      flush();
    }
  }

  // Encodes the launches that are waiting, and then frees what only they still needed.
  void flush() {
    if (!waiting_.empty()) {
      launch(waiting_, values_);
    }
    for (const Slot slot : to_free_) {
      fill(slot, nullptr);
    }
    waiting_.clear();
    to_free_.clear();
    bytes_to_free_ = 0;
  }

  // An input, or a result that is taken twice, gets a new handle.
  AtenTensorHandle take(Slot slot) {
    const bool is_owned = slot < owned_.size() && owned_[slot] != nullptr;
    return is_owned ? owned_[slot].release() : new_handle(values_.slots.at(slot));
  }

 private:
  void fill(Slot slot, OwnedTensor tensor) {
    values_.slots.at(slot) = tensor.get();
    owned_.at(slot) = std::move(tensor);
  }

  std::vector<OwnedTensor> call_aten(const CallAten& step) const {
    // The dispatcher takes the arguments from the stack, and leaves the results in their place.
    std::vector<StableIValue> stack(std::max(step.arguments.size(), step.results.size()) + 1);
    for (size_t i = 0; i < step.arguments.size(); ++i) {
      stack[i] = boxed(step.arguments[i]);
    }
    const AOTITorchError code = torch_call_dispatcher(step.name.c_str(), step.overload.c_str(),
                                                      stack.data(), TORCH_TARGET_VERSION);
    if (code != AOTI_TORCH_SUCCESS && error_sources != nullptr) {
      error_sources.load()->of_aten_call();
    }
    AbiLibrary::torch().check(code, step.name.c_str());

    if (step.returns_list) {
      const auto list = reinterpret_cast<StableListHandle>(stack[0]);
      stack = items_of(list);
      torch_delete_list(list);
    } else {
      stack.resize(step.results.size());
    }
    std::vector<OwnedTensor> results;
    for (const StableIValue result : stack) {
      results.emplace_back(reinterpret_cast<AtenTensorHandle>(result));
    }
    return results;
  }

  StableIValue boxed(const Argument& argument) const {
    switch (argument.kind) {
      case 'T':
        return reinterpret_cast<StableIValue>(new_handle(values_.slots.at(argument.word)));
      case 'r':
        return values_.ints.at(argument.word);
      case 'f': {
        StableIValue bits = 0;
        std::memcpy(&bits, &values_.floats.at(argument.word), sizeof(double));
        return bits;
      }
      case 's': {
        StringHandle text = nullptr;
        CHECK_TORCH(torch_new_string_handle(argument.text.data(), argument.text.size(), &text));
        return reinterpret_cast<StableIValue>(text);
      }
      case '?':
        return reinterpret_cast<StableIValue>(new StableIValue(boxed(argument.items.at(0))));
      case '[': {
        StableListHandle list = nullptr;
        CHECK_TORCH(torch_new_list_reserve_size(argument.items.size(), &list));
        for (const Argument& item : argument.items) {
          CHECK_TORCH(torch_list_push_back(list, boxed(item)));
        }
        return reinterpret_cast<StableIValue>(list);
      }
      default:
        return argument.word;
    }
  }

  CallValues& values_;
  std::vector<OwnedTensor> owned_;  // by slot, and null for the call's own tensors
  std::vector<const Launch*> waiting_;
  std::vector<Slot> to_free_;
  int64_t bytes_to_free_ = 0;
};

}  // namespace

std::vector<AtenTensorHandle> replay(const Plan& plan, CallValues& values) {
  for (const RuntimeInt& bounds : plan.runtime_ints) {
    check_bounds(bounds, values);
  }
  Replay state(values, plan.slot_count);
  for (const Step& step : plan.steps) {
    std::visit(state, step);
  }
  state.flush();
  std::vector<AtenTensorHandle> results;
  results.reserve(plan.results.size());
  for (const Slot slot : plan.results) {
    results.push_back(state.take(slot));
  }
  return results;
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
