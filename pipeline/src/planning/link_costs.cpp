#include "planning/link_costs.hpp"

#include <algorithm>
#include <cmath>

namespace troupe::pipeline {

LinkCosts::LinkCosts(const std::vector<Cost>& layers, const std::vector<Capacity>& stages)
    : stages_(&stages) {
  double operations = 0;
  double units = 0;
  int64_t bytes = 0;
  for (const Cost& layer : layers) {
    operations += layer.operations;
    units += layer.forward;
    for (const Cost::Delivery& delivery : layer.deliveries) bytes += delivery.bytes;
  }
  const bool is_measured = std::ranges::any_of(stages, [](const Capacity& stage) {
    return stage.link.latency > 0 || std::isfinite(stage.link.bandwidth);
  });
  if (bytes == 0 || !is_measured) return;
  units_per_second_ = operations > 0 ? stages.front().flops * units / operations : 1;
}

// Only the links between neighbours are measured. Any other counts as the worse of the two stages'.
Hop LinkCosts::hop(int from, int to, int64_t bytes) const {
  const auto count = static_cast<int>(stages_->size());
  const LinkSpeed& own = (*stages_)[from].link;
  const LinkSpeed& other = (*stages_)[to].link;
  LinkSpeed link{std::max(own.latency, other.latency), std::min(own.bandwidth, other.bandwidth)};
  if ((to + 1) % count == from) link = other;
  if ((from + 1) % count == to) link = own;
  return {link.latency * units_per_second_,
          static_cast<double>(bytes) / link.bandwidth * units_per_second_};
}

}  // namespace troupe::pipeline
