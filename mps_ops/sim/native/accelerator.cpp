// torch allows one accelerator in a build, and PyPI's Linux build has CUDA. With a second, autograd
// and Dynamo raise. There is no switch for that, so we make the others say that they are not built.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/HIPHooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>

#include "launch.h"

namespace sim {
namespace {

using Hooks = at::AcceleratorHooksInterface;

bool is_not_built(const Hooks*) {
  return false;
}

// In the Itanium ABI, a pointer to a virtual method starts with its offset in the table; on x86-64,
// plus one.
void** table_entry(const Hooks& hooks, bool (Hooks::*method)() const) {
  uintptr_t offset = 0;
  std::memcpy(&offset, &method, sizeof(offset));
  void** table = *reinterpret_cast<void** const*>(&hooks);
  return table + offset / sizeof(void*);
}

void hide(const Hooks& hooks) {
  if (!hooks.isBuilt()) {
    return;
  }
  void** entry = table_entry(hooks, &Hooks::isBuilt);
  const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);
  void* page = reinterpret_cast<void*>(uintptr_t(entry) / page_bytes * page_bytes);
  if (mprotect(page, page_bytes, PROT_READ | PROT_WRITE) == 0) {
    *entry = reinterpret_cast<void*>(&is_not_built);
  }
}

}  // namespace

SIM_EXPORT void sim_become_the_only_accelerator() {
  hide(at::detail::getCUDAHooks());
  hide(at::detail::getHIPHooks());
  hide(at::detail::getXPUHooks());
}

}  // namespace sim
