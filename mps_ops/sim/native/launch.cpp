#include "launch.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <map>
#include <memory>
#include <stdexcept>

namespace sim {
namespace {

Kernel* loading = nullptr;

}  // namespace

char* reserve_addresses(size_t bytes) {
  void* region = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (region == MAP_FAILED) {
    throw std::runtime_error(join("the simulator could not reserve ", bytes, " bytes"));
  }
  madvise(region, bytes, MADV_NOHUGEPAGE);
  return static_cast<char*>(region);
}

char* ThreadgroupRegion::begin() {
  static char* const region = reserve_addresses(kSpacing * kMaxArrays);
  return region;
}

size_t Kernel::threadgroup_bytes() const {
  size_t total = 0;
  for (const ThreadgroupArray& array : arrays) {
    total += array.bytes;
  }
  return total;
}

size_t Binding::span() const {
  int64_t last = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 0) {
      return 0;
    }
    last += (sizes[axis] - 1) * strides[axis];
  }
  return (last + 1) * element_bytes;
}

Kernel& load_kernel(const std::string& path) {
  static auto& loaded = *new std::map<std::string, std::unique_ptr<Kernel>>;
  if (loaded.count(path) == 0) {
    auto kernel = std::make_unique<Kernel>();
    ThreadgroupRegion::begin();  // may throw, which it must not do inside dlopen
    loading = kernel.get();
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) {
      throw std::runtime_error(dlerror());
    }
    kernel->entry = reinterpret_cast<decltype(kernel->entry)>(dlsym(library, "msl_entry"));
    const auto image = static_cast<const char* const*>(dlsym(library, "msl_image"));
    kernel->image_begin = image[0];
    kernel->image_end = image[1];
    loaded[path] = std::move(kernel);
  }
  Kernel& kernel = *loaded[path];
  if (kernel.threadgroup_bytes() > kMaxThreadgroupBytes) {
    throw std::runtime_error(join("the kernel has ", kernel.threadgroup_bytes(),
                                  " bytes of threadgroup memory, and the limit is 32 KB"));
  }
  if (kernel.arrays.size() > ThreadgroupRegion::kMaxArrays) {
    throw std::runtime_error("the simulator has room for 64 threadgroup variables");
  }
  return kernel;
}

}  // namespace sim

void* msl_declare_array(const char* name, unsigned long bytes) {
  using sim::ThreadgroupRegion;
  auto& arrays = sim::loading->arrays;
  const size_t offset =
      ThreadgroupRegion::kSpacing * arrays.size() + ThreadgroupRegion::kSpacing / 2;
  arrays.push_back({name, ThreadgroupRegion::begin() + offset, bytes});
  return arrays.back().address;
}

int msl_declare_thread_limit(unsigned limit) {
  sim::loading->thread_limit = limit;
  return 0;
}
