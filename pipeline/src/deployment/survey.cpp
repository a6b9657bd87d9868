#include "deployment/survey.hpp"

#include <algorithm>

namespace troupe::pipeline {

// The nodes of one machine are asked one at a time, because they share its cores. Local nodes count
// as equal, unless they have different kinds of device.
NodeSurvey::NodeSurvey(Outbox& out, Mesh& mesh, Measurements& known, Devices devices, int threads,
                       uint64_t epoch)
    : out_(&out),
      mesh_(&mesh),
      known_(&known),
      devices_(std::move(devices)),
      request_{.driver = out.self,
               .epoch = epoch,
               .threads = threads,
               .times_products = !mesh.is_local() || devices_.is_mixed()},
      replies_(mesh.stages()) {
  if (mesh.is_local() && !devices_.is_cuda()) {
    answered_ = mesh.stages();
    return;
  }
  for (int stage = 0; stage < mesh.stages(); ++stage) {
    unasked_[mesh.workers[stage].address.host].push_back(stage);
  }
  for (const auto& [host, stages] : unasked_) {
    do {
      ask_next_on(host);
    } while (!request_.times_products && !stages.empty());
  }
}

int NodeSurvey::next_stage(int stage) const {
  return mesh_->stage_at(mesh_->replica_of(stage),
                         (mesh_->position_of(stage) + 1) % mesh_->depth());
}

std::pair<int, int> NodeSurvey::link_of(int stage) const {
  return {mesh_->workers[stage].place, mesh_->workers[next_stage(stage)].place};
}

void NodeSurvey::ask_next_on(const std::string& host) {
  std::deque<int>& stages = unasked_.at(host);
  if (stages.empty()) return;
  const int stage = stages.front();
  stages.pop_front();

  const Cluster::Worker& worker = mesh_->workers[stage];
  Survey request = request_;
  request.stage = stage;
  request.stages_on_host = mesh_->stages_on_host(stage);
  if (const std::vector<Device>& list = devices_.list(); !list.empty()) {
    request.device = list[worker.place % list.size()];
  } else if (devices_.is_cuda()) {
    request.device = {Device::Kind::cuda, worker.place_on_host};
    request.fallback = devices_.is_mixed() ? Survey::Fallback::cpu : Survey::Fallback::shared_gpu;
    for (int other = 0; other < stage; ++other) {
      if (mesh_->workers[other].address.host == host)
        request.taken_gpus.push_back(mesh_->gpus[other]);
    }
  }
  if (!worker.is_local && next_stage(stage) != stage && !known_->links.contains(link_of(stage))) {
    request.neighbour = mesh_->workers[next_stage(stage)];
  }
  out_->send({worker.node, host_name}, std::move(request));
}

void NodeSurvey::receive(const Surveyed& reply) {
  replies_.at(reply.stage) = reply;
  mesh_->devices[reply.stage] = reply.device;
  mesh_->gpus[reply.stage] = reply.gpu;
  mesh_->link_domains[reply.stage] = reply.link_domain;
  most_flops_ = std::max(most_flops_, reply.flops);
  if (reply.link) known_->links[link_of(reply.stage)] = *reply.link;
  ++answered_;
  ask_next_on(mesh_->workers[reply.stage].address.host);
}

Capacity NodeSurvey::capacity_of(int stage) const {
  const Surveyed& reply = replies_[stage];
  const Cluster::Worker& worker = mesh_->workers[stage];
  Capacity capacity{.bytes = reply.free_bytes, .flops = most_flops_};
  // So short a test cannot tell a small difference from noise.
  if (reply.flops > 0 && reply.flops < 0.7 * most_flops_)
    capacity.speed = reply.flops / most_flops_;
  if (reply.device.is_cuda()) {
    const int64_t sharers = std::ranges::count(mesh_->gpus, reply.gpu);
    capacity.speed /= static_cast<double>(sharers);
    capacity.bytes /= sharers;
  } else if (reply.free_bytes != INT64_MAX) {
    capacity.bytes = reply.free_bytes / mesh_->stages_on_host(stage) + reply.kept_bytes;
  }
  if (known_->speeds.contains(worker.node)) capacity.speed = known_->speeds.at(worker.node);
  if (known_->links.contains(link_of(stage))) capacity.link = known_->links.at(link_of(stage));
  return capacity;
}

int64_t NodeSurvey::spare_host_bytes(int stage, int64_t planned) const {
  const Surveyed& reply = replies_[stage];
  if (reply.device.is_cpu()) return capacity_of(stage).bytes - planned;
  return reply.host_bytes / mesh_->stages_on_host(stage);
}

std::vector<Capacity> NodeSurvey::capacities() const {
  std::vector<Capacity> stages(mesh_->stages());
  for (int stage = 0; stage < mesh_->stages(); ++stage) stages[stage] = capacity_of(stage);
  return by_position(stages, *mesh_);
}

std::vector<Capacity> by_position(const std::vector<Capacity>& stages, const Mesh& mesh) {
  std::vector<Capacity> least(stages.begin(), stages.begin() + mesh.depth());
  for (int stage = mesh.depth(); stage < mesh.stages(); ++stage) {
    const Capacity& own = stages[stage];
    Capacity& position = least[mesh.position_of(stage)];
    position.speed = std::min(position.speed, own.speed);
    position.bytes = std::min(position.bytes, own.bytes);
    position.link = {std::max(position.link.latency, own.link.latency),
                     std::min(position.link.bandwidth, own.link.bandwidth)};
  }
  return least;
}

}  // namespace troupe::pipeline
