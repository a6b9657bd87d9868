#include "protocol/mesh.hpp"

#include <algorithm>

#include "troupe/tensor/backend.hpp"

namespace troupe::pipeline {

Mesh Mesh::over(const std::vector<Cluster::Worker>& workers, int replicas, int most_depth) {
  Mesh mesh{replicas};
  const size_t stages = std::clamp<size_t>(workers.size() / replicas, 1, most_depth) * replicas;
  for (size_t i = 0; i < stages; ++i) mesh.workers.push_back(workers[i % workers.size()]);
  mesh.devices.resize(stages);
  mesh.gpus.resize(stages);
  mesh.link_domains.resize(stages);
  return mesh;
}

std::vector<int> Mesh::replicas_of(int stage) const {
  std::vector<int> same(replicas);
  for (int i = 0; i < replicas; ++i) same[i] = stage_at(i, position_of(stage));
  return same;
}

std::set<NodeId> Mesh::nodes() const {
  std::set<NodeId> all;
  for (const Cluster::Worker& worker : workers) all.insert(worker.node);
  return all;
}

int Mesh::stage_on(NodeId node) const {
  const auto found = std::ranges::find(workers, node, &Cluster::Worker::node);
  return found == workers.end() ? -1 : static_cast<int>(found - workers.begin());
}

int Mesh::stages_on_host(int stage) const {
  const auto host_of = [](const Cluster::Worker& worker) { return worker.address.host; };
  return static_cast<int>(std::ranges::count(workers, host_of(workers[stage]), host_of));
}

bool Mesh::uses_gpus() const { return std::ranges::any_of(devices, &Device::is_cuda); }
bool Mesh::uses_cpus() const { return std::ranges::any_of(devices, &Device::is_cpu); }

bool Mesh::links_gpus(int stage, int other) const {
  const auto is_alone = [&](int own) {
    for (int i = 0; i < stages(); ++i) {
      if (workers[i].node == workers[own].node && devices[i].is_cuda() != (i == own)) return false;
    }
    return true;
  };
  return stage >= 0 && other >= 0 && is_alone(stage) && is_alone(other) &&
         gpus[stage] != gpus[other] && link_domains[stage] == link_domains[other];
}

std::string Mesh::describe_gpu_links() const {
  std::set<std::string> domains(link_domains.begin(), link_domains.end());
  domains.erase("");
  if (std::ranges::count(link_domains, DeviceInfo::any_host) > 1) {
    return "NCCL may carry tensors between hosts, without encryption or authentication, since "
           "TROUPE_NCCL_BETWEEN_HOSTS is set";
  }
  if (domains.size() < 2) return "";
  return "tensors between the GPUs of different hosts pass through host memory and TLS; on a "
         "network that you trust, TROUPE_NCCL_BETWEEN_HOSTS=1 on every node lets NCCL carry them";
}

std::string Mesh::describe(int stage) const {
  return fmt::format("stage {}, on {}", stage, workers.at(stage).name);
}

}  // namespace troupe::pipeline
