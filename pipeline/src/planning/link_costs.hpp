#pragma once

#include <vector>

#include "troupe/pipeline/plan.hpp"

namespace troupe::pipeline {

/// What the links between stages take, in the unit of the layers' costs.
class LinkCosts {
 public:
  /// `stages` must outlive it.
  LinkCosts(const std::vector<Cost>& layers, const std::vector<Capacity>& stages);

  /// True if no link was measured, or the costs do not tell what the layers send.
  bool are_free() const { return units_per_second_ == 0; }
  Hop hop(int from, int to, int64_t bytes) const;

 private:
  const std::vector<Capacity>* stages_;
  double units_per_second_ = 0;
};

}  // namespace troupe::pipeline
