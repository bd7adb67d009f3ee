// Watches every access of a checked kernel. The kernel is compiled with
// -fsanitize=thread,alignment, and checker.cpp supplies the functions that those options call, in
// place of their runtimes.
#pragma once

#include "launch.h"

namespace sim::checker {

void launch_started(const Launch& launch);
void library_loading();  // its initialisers call the hooks too, and go unchecked
void threadgroup_started();

// Any barrier puts earlier reads before later writes. Only a fence makes a write visible.
void threadgroup_synchronized(bool orders_memory);
void simdgroup_synchronized(unsigned simdgroup, bool orders_memory);

void atomic_access(const void* address);

}  // namespace sim::checker
