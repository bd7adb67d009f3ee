// Runs the steps of a plan on the arguments of one call.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plan.h"

struct AtenTensorOpaque;

namespace mps_ops {

// The parts of a call that are not in its key.
struct CallValues {
  std::vector<AtenTensorOpaque*> slots;  // borrowed
  std::vector<double> floats;
  std::vector<int64_t> ints;
};

// Returns a new handle for each of the plan's results, which the caller then owns.
std::vector<AtenTensorOpaque*> replay(const Plan& plan, CallValues& values);

// The observer gets a step's note before the step runs, and may throw to refuse it.
// It sees every CallAten, and each Launch only while observe_launches is on.
using Observer = std::function<void(const std::string& note)>;
void set_observer(Observer observer);
void observe_launches(bool on);

// Torch's C interface reduces an exception to a code. After a failure, these throw the exception
// itself, with its type. They return if they have none.
struct ErrorSources {
  std::function<void()> of_aten_call;
  std::function<void(const Layout&)> of_allocation;
};
void set_error_sources(ErrorSources sources);

}  // namespace mps_ops
