#pragma once

#include <memory>
#include <string>
#include <unordered_map>

#include "plan.h"

namespace mps_ops {

// The cache keeps two generations, and a plan stays for as long as it is used once in each.
class PlanCache {
 public:
  using Entry = std::shared_ptr<const Plan>;

  struct Statistics {
    uint64_t plans;
    uint64_t misses;
  };

  static PlanCache& instance();

  Entry find_or_plan(const std::string& key, const Planner& planner);
  void clear();
  Statistics statistics() const;

 private:
  static constexpr size_t kGenerationSize = 4096;

  Entry keep(const std::string& key, Entry plan);

  std::unordered_map<std::string, Entry> young_;
  std::unordered_map<std::string, Entry> old_;
  uint64_t clears_ = 0;
  uint64_t misses_ = 0;
};

}  // namespace mps_ops
