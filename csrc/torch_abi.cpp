#include "torch_abi.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace mps_ops {
namespace {

void* open_libtorch() {
  Dl_info info;
  const bool found = dladdr(reinterpret_cast<void*>(&aoti_torch_empty_strided), &info) != 0;
  void* handle = found ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  return handle != nullptr ? handle : RTLD_DEFAULT;
}

}  // namespace

const AbiLibrary& AbiLibrary::torch() {
  static const AbiLibrary library(open_libtorch());
  return library;
}

void* AbiLibrary::find(const char* symbol) const {
  return dlsym(handle_, symbol);
}

void AbiLibrary::fail(const char* action) const {
  // Before 2.13, torch only logs the text.
  const auto last_error =
      reinterpret_cast<const char* (*)()>(find("torch_exception_get_what_without_backtrace"));
  const char* reason = last_error != nullptr ? last_error() : "torch has logged the reason";
  throw std::runtime_error(std::string("mps_ops: ") + action + " failed: " + reason);
}

}  // namespace mps_ops
