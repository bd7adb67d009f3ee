// Every operator has the same boxed MPS kernel, which finds the plan for a call and replays it.
#pragma once

#include <string>
#include <vector>

#include "plan.h"

namespace mps_ops {

// We define schemas here because torch.library removes its own at exit, while threads use them.
void define_operator(const std::string& schema);

// `signature` is as in call.h.
void implement_operator(const std::string& name, std::vector<std::string> signature,
                        Planner planner);

// The id joins the key of every later call. It is process-wide so that it reaches backward.
void set_override_id(int64_t override_id);

}  // namespace mps_ops
