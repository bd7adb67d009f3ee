#include "launcher.h"

#include <dlfcn.h>

#include <exception>
#include <stdexcept>

#include "fork_safe_mutex.h"
#include "torch_abi.h"

// After torch_abi.h, which sets the ABI version.
#include <torch/csrc/inductor/aoti_torch/c/shim_mps.h>

namespace mps_ops {
namespace {

using Kernel = AOTIMetalKernelFunctionHandle;

// We look these up instead of linking them, because a torch without MPS must still import us.
struct Metal {
  AbiLibrary library;

  template <typename Function>
  Function* find(const char* symbol, bool required = true) const {
    void* address = library.find(symbol);
    if (address == nullptr && required) {
      throw std::runtime_error(std::string("mps_ops: this torch has no ") + symbol +
                               "; off a Mac, call mps_ops.sim.enable() first");
    }
    return reinterpret_cast<Function*>(address);
  }

#define LOOK_UP(name)                     \
  decltype(&aoti_torch_mps_##name) name = \
      find<decltype(aoti_torch_mps_##name)>("aoti_torch_mps_" #name)

  LOOK_UP(create_shader_library);
  LOOK_UP(get_kernel_function);
  LOOK_UP(run_command_block);
  LOOK_UP(start_encoding);
  LOOK_UP(set_arg_tensor);
  LOOK_UP(dispatch_array_with_group_size);

#undef LOOK_UP

  // The C function exists from torch 2.14. Before it, MetalKernelFunction::setArg takes the handle.
  using SetBytes = AOTITorchError(Kernel, unsigned, const void*, uint64_t);
  using SetBytesMethod = void(Kernel, unsigned, const void*, uint64_t);
  SetBytes* set_arg_bytes = find<SetBytes>("torch_mps_set_arg_bytes", false);
  SetBytesMethod* set_arg_method = find<SetBytesMethod>(
      "_ZN2at6native3mps19MetalKernelFunction6setArgEjPKvy", set_arg_bytes == nullptr);

  // These are torch::mps::commit, and at::mps::getCurrentMPSStream and getDefaultMPSStream.
  void (*commit)() = find<void()>("_ZN5torch3mps6commitEv", false);
  void* (*current_stream)() = find<void*()>("_ZN2at3mps19getCurrentMPSStreamEv", false);
  void* (*default_stream)() = find<void*()>("_ZN2at3mps19getDefaultMPSStreamEv", false);

  // From 2.16, torch commits by itself at the end of a command block.
  bool must_commit = library.find("_ZN2at3mps9MPSStream14commitIfNeededEv") == nullptr &&
                     commit != nullptr && current_stream != nullptr && default_stream != nullptr;
};

void* substitute_library = nullptr;

const Metal& metal() {
  // If this throws, the next call tries again.
  static const Metal functions{substitute_library != nullptr ? AbiLibrary(substitute_library)
                                                             : AbiLibrary::torch()};
  return functions;
}

struct CommandBlock {
  const std::vector<const Launch*>& launches;
  const CallValues& values;
  std::exception_ptr error;
};

void bind_bytes(Kernel kernel, unsigned index, const std::string& bytes) {
  const Metal& api = metal();
  if (api.set_arg_bytes != nullptr) {
    api.library.check(api.set_arg_bytes(kernel, index, bytes.data(), bytes.size()),
                      "binding parameters");
  } else {
    api.set_arg_method(kernel, index, bytes.data(), bytes.size());
  }
}

// Returns the packed bytes themselves if the call changes none of them, and otherwise `copy`.
const std::string& patched(const Params& params, const CallValues& values, std::string& copy) {
  if (params.floats.empty() && params.patches.empty()) {
    return params.packed;
  }
  copy = params.packed;
  const auto write = [&copy](size_t byte_offset, auto value) {
    copy.replace(byte_offset, sizeof(value), reinterpret_cast<const char*>(&value), sizeof(value));
  };
  for (const auto& [position, byte_offset] : params.floats) {
    write(byte_offset, static_cast<float>(values.floats.at(position)));
  }
  for (const Patch& patch : params.patches) {
    const int64_t value = patch.base + patch.scale * values.ints.at(patch.position);
    write(patch.byte_offset, static_cast<uint32_t>(value));
  }
  return copy;
}

// Runs on torch's serial queue, so it must not allocate a tensor or call an operator.
void encode(const Launch& launch, const CallValues& values) {
  const Metal& api = metal();
  const auto kernel = reinterpret_cast<Kernel>(launch.kernel);
  api.library.check(api.start_encoding(kernel), "starting an encoder");

  unsigned index = 0;
  for (const Slot slot : launch.buffers) {
    api.library.check(api.set_arg_tensor(kernel, index, values.slots.at(slot)), "binding a tensor");
    ++index;
  }
  // Metal copies the bytes as it binds them.
  std::string copy;
  if (!launch.program_params.packed.empty()) {
    bind_bytes(kernel, index, patched(launch.program_params, values, copy));
    ++index;
  }
  bind_bytes(kernel, index, patched(launch.params, values, copy));

  api.library.check(
      api.dispatch_array_with_group_size(kernel, launch.threads.data(), launch.threads.size(),
                                         launch.group_size.data(), launch.group_size.size()),
      "dispatch");
}

// The GPU starts on a command buffer only once it is committed. This runs on torch's serial queue.
void commit_if_due() {
  static size_t launches_since_commit = 0;  // guarded by the lock in launch()
  const Metal& api = metal();
  // Torch 2.14 commits the default stream even on the queue of another, which would be a race.
  if (!api.must_commit || api.current_stream() != api.default_stream()) {
    return;
  }
  ++launches_since_commit;
  if (launches_since_commit == kLaunchesPerCommit) {
    launches_since_commit = 0;
    api.commit();
  }
}

// Carries an exception around torch, which would reduce it to a code.
void encode_callback(Kernel, void* context) {
  CommandBlock& block = *static_cast<CommandBlock*>(context);
  try {
    for (const Launch* launch : block.launches) {
      encode(*launch, block.values);
      commit_if_due();
    }
  } catch (...) {
    block.error = std::current_exception();
  }
}

}  // namespace

void use_metal_library(const std::string& path) {
  substitute_library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (substitute_library == nullptr) {
    throw std::runtime_error(dlerror());
  }
}

uintptr_t compile_kernel(const std::string& source, const std::string& name) {
  const Metal& api = metal();
  AOTIMetalShaderLibraryHandle shader_library = nullptr;
  Kernel kernel = nullptr;
  api.library.check(api.create_shader_library(source.c_str(), &shader_library), "compilation");
  api.library.check(api.get_kernel_function(shader_library, name.c_str(), &kernel), "compilation");
  return reinterpret_cast<uintptr_t>(kernel);
}

void launch(const std::vector<const Launch*>& launches, const CallValues& values) {
  const Metal& api = metal();
  CommandBlock block{launches, values, nullptr};

  // torch.ops releases the GIL, and a kernel handle stores its encoder.
  const std::lock_guard lock(fork_safe_mutex<Metal>());
  const auto first = reinterpret_cast<Kernel>(launches.at(0)->kernel);
  api.library.check(api.run_command_block(first, encode_callback, &block), "launch");
  if (block.error) {
    std::rethrow_exception(block.error);
  }
}

}  // namespace mps_ops
