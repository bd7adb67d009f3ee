// Stands in for torch's aoti_torch_mps_* functions, and holds their caller to the launch rules.
// Only compilation calls Python: a launch runs under the launcher's lock, and must not take the
// GIL.
#include <torch/csrc/inductor/aoti_torch/c/shim_mps.h>
#include <torch/version.h>
#include <algorithm>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>

#include "checker.h"
#include "executor.h"
#include "queue.h"

namespace sim {
namespace {

using Handle = AOTIMetalKernelFunctionHandle;

constexpr size_t kMaxParameterBytes = 4096;
constexpr size_t kErrorCapacity = 8192;

// Returns the kernel, or null with `error` filled in.
using Compiler = Kernel* (*)(const char* source, const char* name, char* error, size_t capacity);

struct Fault {
  std::string kernel_pattern;
  std::string message;  // if empty, the call reports success and does nothing
  int remaining;        // negative for no end
};

Compiler compiler = nullptr;
thread_local std::string last_error;

std::mutex faults_mutex;
std::map<std::string, Fault> faults;
std::atomic<bool> has_faults = false;
thread_local bool skipping_kernels = false;  // not for trials, which have their own thread

// Guarded by the queue.
bool encoding = false;
Launch pending;
alignas(16) char parameter_bytes[kMaxBuffers][kMaxParameterBytes];
int uncommitted_launches = 0;
int commits = 0;

// Their addresses stand for torch's streams.
char streams[2];
thread_local bool on_side_stream = false;

Kernel& kernel_of(Handle handle) {
  return *reinterpret_cast<Kernel*>(handle);
}

// Throws if a failure is planted here. Returns whether the call should go ahead.
bool survives_faults(const char* call, std::string_view subject) {
  if (!has_faults) {
    return true;
  }
  const std::lock_guard lock(faults_mutex);
  const auto found = faults.find(call);
  if (found == faults.end() || found->second.remaining == 0 ||
      subject.find(found->second.kernel_pattern) == std::string_view::npos) {
    return true;
  }
  Fault& fault = found->second;
  fault.remaining -= fault.remaining > 0;
  if (!fault.message.empty()) {
    throw std::runtime_error(fault.message);
  }
  return false;
}

template <typename Work>
AOTITorchError guarded(const char* call, std::string_view subject, Work work) {
  try {
    if (survives_faults(call, subject)) {
      work();
    }
    return AOTI_TORCH_SUCCESS;
  } catch (const std::exception& error) {
    last_error = error.what();
    return AOTI_TORCH_FAILURE;
  }
}

// Takes the parts of a message, so that a call that passes builds none.
template <typename... Parts>
void require(bool condition, Handle handle, const Parts&... parts) {
  if (!condition) {
    throw std::runtime_error(join("kernel ", kernel_of(handle).name, ": ", parts...));
  }
}

void require_encoder(Handle handle) {
  require(is_on_queue() && encoding && pending.kernel == &kernel_of(handle), handle,
          "start_encoding was not called for it in this command block");
}

Binding& bind(Handle handle, unsigned slot) {
  require_encoder(handle);
  require(slot < kMaxBuffers, handle, "buffer index ", slot, " is past 30");
  return pending.bindings[slot].emplace();
}

void bind_tensor(Handle handle, unsigned slot, AtenTensorHandle tensor) {
  int32_t device = 0;
  aoti_torch_get_device_type(tensor, &device);
  require(device == aoti_torch_device_type_mps(), handle, "buffer ", slot, " is not on mps");
  Binding& binding = bind(handle, slot);
  int32_t dtype = 0;
  aoti_torch_get_dtype(tensor, &dtype);
  if (skipping_kernels && dtype != aoti_torch_dtype_int64()) {
    return;
  }
  int64_t rank = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  aoti_torch_get_dim(tensor, &rank);
  aoti_torch_get_sizes(tensor, &sizes);
  aoti_torch_get_strides(tensor, &strides);
  aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&binding.address));
  binding.element_bytes = aoti_torch_dtype_element_size(dtype);
  binding.sizes.assign(sizes, sizes + rank);
  binding.strides.assign(strides, strides + rank);
  require(binding.span() > 0, handle, "buffer ", slot, " is empty, so a Mac would bind nothing");
}

void bind_bytes(Handle handle, unsigned slot, const void* bytes, uint64_t size) {
  require(size >= 1 && size <= kMaxParameterBytes, handle, "buffer ", slot, " is given ", size,
          " bytes, and setBytes takes 1 to 4096");
  Binding& binding = bind(handle, slot);
  binding.address = static_cast<char*>(std::memcpy(parameter_bytes[slot], bytes, size));
  binding.element_bytes = size;
}

// Specification 5.2. Buffers that are only read may share memory.
void require_no_overlap(Handle handle) {
  const auto& parameters = pending.kernel->parameters;
  for (const BufferParameter& written : parameters) {
    for (const BufferParameter& other : parameters) {
      if (written.writable && &written != &other) {
        const Binding& a = *pending.bindings[written.slot];
        const Binding& b = *pending.bindings[other.slot];
        require(a.address + a.span() <= b.address || b.address + b.span() <= a.address, handle,
                "buffers '", written.name, "' and '", other.name, "' overlap");
      }
    }
  }
}

// A skipped kernel's int64 results may serve a stock operator as indices, so they must be in range.
void clear_indices(Handle handle) {
  for (const auto& parameter : kernel_of(handle).parameters) {
    const auto& binding = pending.bindings[parameter.slot];
    if (parameter.writable && binding && binding->element_bytes == sizeof(int64_t)) {
      std::fill_n(binding->address, binding->span(), 0);
    }
  }
}

void dispatch(Handle handle, const uint64_t* threads, size_t rank, const uint64_t* group_size,
              size_t group_rank) {
  require_encoder(handle);
  require(rank >= 1 && rank <= 3 && rank == group_rank, handle, "a grid has 1 to 3 axes");
  for (size_t axis = 0; axis < 3; ++axis) {
    pending.threads[axis] = axis < rank ? threads[axis] : 1;
    pending.group_size[axis] = axis < rank ? group_size[axis] : 1;
  }
  validate(pending);
  for (size_t axis = 0; axis < 3; ++axis) {
    require(pending.threads[axis] > 0 && pending.threads[axis] % pending.group_size[axis] == 0,
            handle, "axis ", axis, " of the grid is not a whole number of threadgroups");
  }
  ++uncommitted_launches;
  if (skipping_kernels) {
    clear_indices(handle);
    return;
  }
  require_no_overlap(handle);
  execute(pending);
}

// Launches have run already, so a commit is only counted.
void commit() {
  if (!is_on_queue() || encoding || on_side_stream) {
    throw std::runtime_error("a commit must come between launches, on the default stream's queue");
  }
  uncommitted_launches = 0;
  ++commits;
}

}  // namespace

// These are torch::mps::commit, and at::mps::getCurrentMPSStream and getDefaultMPSStream.
SIM_EXPORT void _ZN5torch3mps6commitEv() {
  commit();
}

SIM_EXPORT void* _ZN2at3mps19getCurrentMPSStreamEv() {
  return &streams[on_side_stream];
}

SIM_EXPORT void* _ZN2at3mps19getDefaultMPSStreamEv() {
  return &streams[0];
}

// This is MPSStream::commitIfNeeded, with which torch ends a command block from 2.16.
#define TORCH_COMMITS (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16)
#if TORCH_COMMITS
SIM_EXPORT void _ZN2at3mps9MPSStream14commitIfNeededEv() {
  if (uncommitted_launches >= 16 && !encoding && !on_side_stream) {
    commit();
  }
}
#endif

SIM_EXPORT const char* torch_exception_get_what_without_backtrace() {
  return last_error.c_str();
}

SIM_EXPORT AOTITorchError
aoti_torch_mps_create_shader_library(const char* source, AOTIMetalShaderLibraryHandle* library) {
  return guarded("create_shader_library", source, [&] {
    *library = reinterpret_cast<AOTIMetalShaderLibraryHandle>(new std::string(source));
  });
}

SIM_EXPORT AOTITorchError aoti_torch_mps_get_kernel_function(AOTIMetalShaderLibraryHandle library,
                                                             const char* name, Handle* handle) {
  return guarded("get_kernel_function", name, [&] {
    char error[kErrorCapacity] = "the compiler was interrupted";
    const std::string& source = *reinterpret_cast<std::string*>(library);
    *handle = reinterpret_cast<Handle>(compiler(source.c_str(), name, error, sizeof(error)));
    if (*handle == nullptr) {
      throw std::runtime_error(error);
    }
  });
}

SIM_EXPORT AOTITorchError aoti_torch_mps_run_command_block(
    Handle handle, aoti_torch_mps_command_block_callback_t block, void* context) {
  return guarded("run_command_block", kernel_of(handle).name, [&] {
    const auto work = [&] {
      encoding = false;
      block(handle, context);
#if TORCH_COMMITS
      _ZN2at3mps9MPSStream14commitIfNeededEv();
#endif
    };
    run_on_queue(std::ref(work));
  });
}

SIM_EXPORT AOTITorchError aoti_torch_mps_start_encoding(Handle handle) {
  return guarded("start_encoding", kernel_of(handle).name, [&] {
    require(is_on_queue(), handle, "start_encoding was called outside a command block");
    encoding = true;
    pending.kernel = &kernel_of(handle);
    for (auto& binding : pending.bindings) {
      binding.reset();
    }
  });
}

SIM_EXPORT AOTITorchError aoti_torch_mps_set_arg_tensor(Handle handle, unsigned slot,
                                                        AtenTensorHandle tensor) {
  return guarded("set_arg_tensor", kernel_of(handle).name,
                 [&] { bind_tensor(handle, slot, tensor); });
}

// The launcher must find here what it would find in this version of torch on a Mac.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
SIM_EXPORT AOTITorchError torch_mps_set_arg_bytes(Handle handle, unsigned slot, const void* bytes,
                                                  uint64_t size) {
  return guarded("set_arg_bytes", kernel_of(handle).name,
                 [&] { bind_bytes(handle, slot, bytes, size); });
}
#else
SIM_EXPORT void _ZN2at6native3mps19MetalKernelFunction6setArgEjPKvy(Handle handle, unsigned slot,
                                                                    const void* bytes,
                                                                    uint64_t size) {
  if (survives_faults("set_arg_bytes", kernel_of(handle).name)) {
    bind_bytes(handle, slot, bytes, size);
  }
}
#endif

SIM_EXPORT AOTITorchError aoti_torch_mps_dispatch_array_with_group_size(Handle handle,
                                                                        const uint64_t* threads,
                                                                        size_t rank,
                                                                        const uint64_t* group_size,
                                                                        size_t group_rank) {
  const AOTITorchError code = guarded("dispatch", kernel_of(handle).name, [&] {
    dispatch(handle, threads, rank, group_size, group_rank);
  });
  encoding = false;  // so that every launch binds every slot, even after a planted fault
  return code;
}

// The rest is for mps_ops/sim/executor.py.

SIM_EXPORT void sim_set_compiler(Compiler function) {
  compiler = function;
}

SIM_EXPORT void sim_skip_kernels(bool skip) {
  skipping_kernels = skip;
}

SIM_EXPORT int sim_commit_count() {
  int count = 0;
  run_on_queue([&] { count = commits; });
  return count;
}

SIM_EXPORT void sim_use_side_stream(bool use) {
  on_side_stream = use;
}

SIM_EXPORT void sim_limit_threads(unsigned limit) {
  set_pipeline_thread_limit(limit);
}

SIM_EXPORT void sim_plant_fault(const char* call, const char* kernel_pattern, const char* message,
                                int times) {
  const std::lock_guard lock(faults_mutex);
  faults[call] = {kernel_pattern, message, times};
  if (times == 0) {
    faults.erase(call);
  }
  has_faults = !faults.empty();
}

struct PlainParameter {
  const char* name;
  unsigned slot;
  bool writable;
  bool in_constant_space;
  bool optional;
};

SIM_EXPORT AOTITorchError sim_load_kernel(const char* path, const char* name, bool checked,
                                          const PlainParameter* parameters, size_t count,
                                          Kernel** result) {
  return guarded("load", name, [&] {
    run_on_queue([&] {
      checker::library_loading();
      *result = new Kernel(load_kernel(path));
    });
    (*result)->name = name;
    (*result)->checked = checked;
    for (const PlainParameter* each = parameters; each != parameters + count; ++each) {
      (*result)->parameters.push_back(
          {each->name, each->slot, each->writable, each->in_constant_space, each->optional});
    }
  });
}

SIM_EXPORT unsigned sim_max_threads(const Kernel* kernel) {
  return max_threads(*kernel);
}

SIM_EXPORT unsigned sim_threadgroup_bytes(const Kernel* kernel) {
  return kernel->threadgroup_bytes();
}

struct PlainBinding {
  unsigned slot;
  char* address;
  int64_t element_bytes;
  int64_t rank;
  const int64_t* sizes;
  const int64_t* strides;
};

// A launch by torch.mps.compile_shader, which is not held to the launcher's own rules.
SIM_EXPORT AOTITorchError sim_launch(const Kernel* kernel, const PlainBinding* bindings,
                                     size_t count, const Extent* threads,
                                     const Extent* group_size) {
  return guarded("dispatch", kernel->name, [&] {
    Launch launch{kernel, {}, *threads, *group_size};
    for (const PlainBinding* each = bindings; each != bindings + count; ++each) {
      launch.bindings.at(each->slot) = Binding{each->address,
                                               each->element_bytes,
                                               {each->sizes, each->sizes + each->rank},
                                               {each->strides, each->strides + each->rank}};
    }
    run_on_queue([&] {
      validate(launch);
      execute(launch);
    });
  });
}

}  // namespace sim
