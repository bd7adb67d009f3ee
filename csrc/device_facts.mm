// Talks to the system only, never to torch. Built without ARC, as torch is.
#include "device_facts.h"

#import <Foundation/Foundation.h>
#import <IOKit/IOKitLib.h>
#import <Metal/Metal.h>
#include <sys/sysctl.h>

#include <cstdio>

namespace mps_ops {
namespace {

// The system's default device can be nil in a process with no window server; this list is not.
id<MTLDevice> first_device() {
  static NSArray* const devices = MTLCopyAllDevices();
  return [devices count] > 0 ? [devices objectAtIndex:0] : nil;
}

// By number, since an older SDK has no names for the newer families.
int apple_family(id<MTLDevice> device) {
  constexpr int kOldest = 7;
  constexpr int kNewest = 15;
  for (int family = kNewest; family >= kOldest; --family) {
    if ([device supportsFamily:static_cast<MTLGPUFamily>(MTLGPUFamilyApple7 + family - kOldest)]) {
      return family;
    }
  }
  return 0;
}

// Metal does not tell; the I/O registry does.
int core_count() {
  io_iterator_t matches = MACH_PORT_NULL;
  if (IOServiceGetMatchingServices(MACH_PORT_NULL, IOServiceMatching("AGXAccelerator"), &matches) !=
      KERN_SUCCESS) {
    return 0;
  }
  const io_service_t gpu = IOIteratorNext(matches);
  IOObjectRelease(matches);
  if (gpu == MACH_PORT_NULL) {
    return 0;
  }
  int cores = 0;
  const CFTypeRef property =
      IORegistryEntryCreateCFProperty(gpu, CFSTR("gpu-core-count"), kCFAllocatorDefault, 0);
  if (property != nullptr) {
    if (CFGetTypeID(property) == CFNumberGetTypeID()) {
      CFNumberGetValue(static_cast<CFNumberRef>(property), kCFNumberIntType, &cores);
    }
    CFRelease(property);
  }
  IOObjectRelease(gpu);
  return cores;
}

std::string system_text(const char* name) {
  char text[64] = {};
  size_t capacity = sizeof(text) - 1;
  return sysctlbyname(name, text, &capacity, nullptr, 0) == 0 ? text : "unknown";
}

std::array<int64_t, 3> system_version(const char* name) {
  int major = 0;
  int minor = 0;
  int patch = 0;
  std::sscanf(system_text(name).c_str(), "%d.%d.%d", &major, &minor, &patch);
  return {major, minor, patch};
}

std::array<int64_t, 3> macos_version() {
  const auto stated = system_version("kern.osproductversion");
  if (stated[0] != 16) {
    return stated;
  }
  // Every macOS 26 calls itself 16.0 to a Python that was built with an older SDK. The kernel keeps
  // its own number: Darwin 25.2 is macOS 26.2.
  const auto darwin = system_version("kern.osrelease");
  return {darwin[0] + 1, darwin[1], 0};
}

}  // namespace

std::optional<DeviceFacts> read_device_facts() {
  @autoreleasepool {
    const id<MTLDevice> device = first_device();
    if (device == nil) {
      return std::nullopt;
    }
    DeviceFacts facts;
    facts.name = [[device name] UTF8String];
    facts.family = apple_family(device);
    facts.cores = core_count();
    facts.max_threads_per_threadgroup = [device maxThreadsPerThreadgroup].width;
    facts.max_threadgroup_bytes = [device maxThreadgroupMemoryLength];
    facts.max_buffer_bytes = [device maxBufferLength];
    facts.macos_version = macos_version();
    facts.macos_build = system_text("kern.osversion");
    return facts;
  }
}

}  // namespace mps_ops
