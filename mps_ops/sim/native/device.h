// A virtual "mps" device for builds of torch that have none. Its tensors carry the real MPS
// dispatch keys, and live in host memory.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>

namespace sim {

inline const c10::Device kMps(c10::kMPS, 0);

c10::Allocator* device_allocator();

// The CPU generator behind an mps one; behind the default, if none is given.
at::Generator host_generator(const std::optional<at::Generator>& generator);

// On a Mac, torch's queue is serial, and whatever re-enters it hangs.
void require_off_queue(const char* action);

}  // namespace sim
