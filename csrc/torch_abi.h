// The C half of torch's stable ABI. Its C++ wrappers leak string arguments in torch 2.11 to 2.13.
#pragma once

#define TORCH_TARGET_VERSION 0x020a000000000000  // 2.10

#include <torch/csrc/stable/c/shim.h>

#include <memory>

namespace mps_ops {

// A loaded library that implements functions of the ABI.
class AbiLibrary {
 public:
  explicit AbiLibrary(void* handle) : handle_(handle) {}

  static const AbiLibrary& torch();

  // Null if the library lacks it.
  void* find(const char* symbol) const;

  // The ABI turns every exception into a code. This turns it back, with its text where it has one.
  void check(AOTITorchError code, const char* action) const {
    if (code != AOTI_TORCH_SUCCESS) {
      fail(action);
    }
  }

 private:
  [[noreturn]] void fail(const char* action) const;

  void* handle_;
};

#define CHECK_TORCH(call) ::mps_ops::AbiLibrary::torch().check(call, #call)

struct TensorDeleter {
  void operator()(AtenTensorHandle tensor) const {
    aoti_torch_delete_tensor_object(tensor);
  }
};

using OwnedTensor = std::unique_ptr<AtenTensorOpaque, TensorDeleter>;

}  // namespace mps_ops
