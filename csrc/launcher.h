// The only code that knows aoti_torch_mps_*, torch's C interface to its own Metal command encoder.
#pragma once

#include <string>

#include "replay.h"

namespace mps_ops {

// Looks the interface up in this library instead of in torch. Call it before the first compilation.
void use_metal_library(const std::string& path);

// The kernel lives until the process ends.
uintptr_t compile_kernel(const std::string& source, const std::string& name);

// This is torch 2.16's own limit, which was chosen by measuring.
constexpr size_t kLaunchesPerCommit = 16;

// Encodes one or more launches, in order, in one command block.
void launch(const std::vector<const Launch*>& launches, const CallValues& values);

}  // namespace mps_ops
