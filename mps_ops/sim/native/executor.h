// Runs a launch on the calling thread, a threadgroup at a time, with a fiber for each Metal thread.
// It has global state: the caller must keep to one launch at a time.
#pragma once

#include "launch.h"

namespace sim {

// Throws std::runtime_error if the kernel does something that Metal leaves undefined.
void execute(const Launch& launch);

// For the checker, which runs on the fibers.
unsigned running_thread();
bool is_on_a_stack(const void* address);
[[noreturn]] void abandon_launch(std::string reason);

}  // namespace sim
