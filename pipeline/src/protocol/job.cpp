#include "protocol/job.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include <fnmatch.h>

namespace troupe::pipeline {

std::vector<int> Job::peers_of(int stage) const {
  std::vector<int> peers(replicas);
  for (int replica = 0; replica < replicas; ++replica) {
    peers[replica] = replica * depth() + stage % depth();
  }
  return peers;
}

std::set<NodeId> Job::nodes() const {
  std::set<NodeId> all;
  for (const Cluster::Worker& worker : workers) all.insert(worker.node);
  return all;
}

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

bool Job::on_two_gpus(int stage, int other) const {
  return stage != Wiring::driver && other != Wiring::driver && devices[stage].is_cuda() &&
         uuids[stage] != uuids[other];
}

Address Job::stage_address(int stage) const {
  return {workers[stage].node, fmt::format("{}/stage/{}", coordinator.name, stage)};
}

Address Job::port_address(int stage) const {
  return {workers[stage].node, fmt::format("{}/port/{}", coordinator.name, stage)};
}

Address Job::ring_address(int stage) const {
  return {workers[stage].node, fmt::format("{}/ring/{}", coordinator.name, stage)};
}

Address Job::partition_address(int partition) const {
  const Address stage = stage_address(placement[partition]);
  return {stage.node, fmt::format("{}/partition/{}", stage.name, partition)};
}

Address Job::address_of(int layer) const {
  return layer == Wiring::driver ? coordinator : partition_address(partition_of(layer));
}

bool matches(const std::string& pattern, const std::string& name) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

}  // namespace troupe::pipeline
