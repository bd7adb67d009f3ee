// One boxed MPS kernel for every operator: read the call into a key, find its plan, replay it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plan.h"

namespace mps_ops {

// Defined here, since torch.library removes its schemas at exit, under threads that still use them.
void define_operator(const std::string& schema);

// `signature` is as in call.h.
void implement_operator(const std::string& name, std::vector<std::string> signature,
                        Planner planner);

// Joins the key of every later call. Process-wide, as a thread-local would not reach backward.
void set_override_id(int64_t override_id);

// The observer gets a plan's note before the plan runs, and may throw to refuse it.
// It sees every plan that leaves a call to stock, and the others only while observe_launches is on.
using Observer = std::function<void(const std::string& note)>;
void set_observer(Observer observer);
void observe_launches(bool on);

// Torch's C interface reduces an exception to a code. After a failure, these throw the exception
// itself, with its type. They return if they have none.
struct ErrorSources {
  std::function<void()> of_stock_call;
  std::function<void(const Allocation&)> of_allocation;
};
void set_error_sources(ErrorSources sources);

}  // namespace mps_ops
