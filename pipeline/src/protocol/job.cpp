#include "protocol/job.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include <fnmatch.h>

namespace troupe::pipeline {

size_t Job::group_of(const TensorInfo& tensor) const {
  const auto fits = [&](const ParameterGroup& group) {
    return matches(group.pattern, tensor.owner.name);
  };
  return std::ranges::find_if(groups, fits) - groups.begin();
}

int Job::first_layer(int partition) const {
  return std::reduce(balance.begin(), balance.begin() + partition);
}

int Job::partition_of(int layer) const {
  if (layer == Wiring::driver) return layer;
  int partition = 0;
  while (partition + 1 < std::ssize(balance) && layer >= balance[partition])
    layer -= balance[partition++];
  return partition;
}

int Job::stage_of(int layer) const {
  return layer == Wiring::driver ? layer : placement[partition_of(layer)];
}

std::vector<int> Job::stages_of(const TensorInfo& tensor) const {
  std::set<int> stages;
  for (const TensorInfo::Use& use : tensor.uses) stages.insert(stage_of(use.layer));
  return {stages.begin(), stages.end()};
}

std::string stage_name(const Address& driver, uint64_t epoch, int stage) {
  return fmt::format("{}/{}/stage/{}", driver.name, epoch, stage);
}

Address Job::stage_address(int stage) const {
  return {mesh.workers[stage].node, stage_name(driver, epoch, stage)};
}

Address Job::ring_address(int stage) const {
  return {mesh.workers[stage].node, stage_name(driver, epoch, stage) + "/ring"};
}

Address Job::partition_address(int partition) const {
  const Address stage = stage_address(placement[partition]);
  return {stage.node, fmt::format("{}/partition/{}", stage.name, partition)};
}

Address Job::address_of(int layer) const {
  return layer == Wiring::driver ? driver : partition_address(partition_of(layer));
}

bool matches(const std::string& pattern, const std::string& name) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

}  // namespace troupe::pipeline
