#include "plan_cache.h"

#include <utility>

#include "fork_safe_mutex.h"

namespace mps_ops {

PlanCache& PlanCache::instance() {
  static PlanCache* const cache = new PlanCache;  // other threads may outlive static destructors
  return *cache;
}

PlanCache::Entry PlanCache::find_or_plan(const std::string& key, const Planner& planner) {
  std::unique_lock lock(fork_safe_mutex<PlanCache>());
  if (const auto hit = young_.find(key); hit != young_.end()) {
    return hit->second;
  }
  if (auto aged = old_.extract(key)) {
    return keep(key, std::move(aged.mapped()));
  }
  ++misses_;
  const uint64_t clears_before = clears_;

  // The planner takes the GIL and may call operators. Two threads may plan one key; the first wins.
  lock.unlock();
  Entry plan = std::make_shared<const Plan>(planner(key));
  lock.lock();

  return clears_ == clears_before ? keep(key, std::move(plan)) : plan;
}

void PlanCache::clear() {
  const std::lock_guard lock(fork_safe_mutex<PlanCache>());
  young_.clear();
  old_.clear();
  ++clears_;
}

PlanCache::Statistics PlanCache::statistics() const {
  const std::lock_guard lock(fork_safe_mutex<PlanCache>());
  return {young_.size() + old_.size(), misses_};
}

PlanCache::Entry PlanCache::keep(const std::string& key, Entry plan) {
  if (young_.size() >= kGenerationSize) {
    old_ = std::exchange(young_, {});
  }
  return young_.emplace(key, std::move(plan)).first->second;
}

}  // namespace mps_ops
