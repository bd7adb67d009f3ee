#include "queue.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <stdexcept>

namespace sim {
namespace {

std::mutex queue;
thread_local bool on_queue = false;
std::atomic<unsigned> pipeline_thread_limit = kMaxThreads;

template <typename... Parts>
[[noreturn]] void refuse(const Launch& launch, const Parts&... parts) {
  throw std::runtime_error(join("kernel ", launch.kernel->name, ": ", parts...));
}

void validate_grid(const Launch& launch) {
  uint64_t group_threads = 1;
  for (int axis = 0; axis < 3; ++axis) {
    if (launch.group_size[axis] == 0 || launch.threads[axis] >> 32 != 0) {
      refuse(launch, "axis ", axis, " has ", launch.threads[axis], " threads in groups of ",
             launch.group_size[axis], "; a group cannot be empty, and a grid must be under 2^32");
    }
    group_threads *= std::min<uint64_t>(launch.group_size[axis], 1 << 20);
  }
  if (group_threads > max_threads(*launch.kernel)) {
    refuse(launch, "Threadgroup size ", group_threads, " exceeds ", max_threads(*launch.kernel),
           " limit");
  }
}

}  // namespace

void run_on_queue(const std::function<void()>& work) {
  if (on_queue) {
    throw std::runtime_error("a command block was entered from within another");
  }
  const std::lock_guard lock(queue);
  struct Visit {
    ~Visit() {
      on_queue = false;
    }
  } visit;
  on_queue = true;
  work();
}

bool is_on_queue() {
  return on_queue;
}

unsigned max_threads(const Kernel& kernel) {
  return std::min(kernel.thread_limit.value_or(kMaxThreads), pipeline_thread_limit.load());
}

void set_pipeline_thread_limit(unsigned limit) {
  pipeline_thread_limit = limit;
}

void validate(const Launch& launch) {
  validate_grid(launch);
  for (const BufferParameter& parameter : launch.kernel->parameters) {
    const auto& binding = launch.bindings[parameter.slot];
    if (!binding && !parameter.optional) {
      refuse(launch, "buffer ", parameter.slot, " '", parameter.name, "' is not bound");
    }
    if (binding && launch.kernel->checked && parameter.in_constant_space &&
        binding->element_bytes < 4 && uintptr_t(binding->address) % 4 != 0) {
      refuse(launch, "buffer ", parameter.slot, " '", parameter.name,
             "' is in the constant address space, so its offset must be a multiple of 4 bytes");
    }
  }
}

}  // namespace sim
