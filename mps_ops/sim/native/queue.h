// Stands for torch's serial command queue, and refuses the launches that a Mac refuses.
#pragma once

#include <functional>

#include "launch.h"

namespace sim {

// Waits for the queue. On a Mac, entering it from within hangs; here that throws.
void run_on_queue(const std::function<void()>& work);
bool is_on_queue();

// As MTLComputePipelineState's maxTotalThreadsPerThreadgroup.
unsigned max_threads(const Kernel& kernel);
void set_pipeline_thread_limit(unsigned limit);

// Call it on the queue.
void validate(const Launch& launch);

}  // namespace sim
