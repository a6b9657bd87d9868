#include "driver/survey.hpp"

#include <algorithm>

namespace troupe::pipeline {

// GPUs are asked all at once, and CPUs one at a time, because nodes may share cores. Local nodes on
// the CPU count as equal.
NodeSurvey::NodeSurvey(Outbox& out, Mesh& mesh, const Devices& devices, int threads, uint64_t epoch)
    : out_(&out),
      mesh_(&mesh),
      devices_(devices),
      request_{.driver = out.self, .epoch = epoch, .threads = threads},
      measured_(mesh.stages()) {
  if (devices.is_cuda()) {
    for (int stage = 0; stage < mesh.stages(); ++stage) ask(stage);
  } else if (mesh.workers.front().is_local) {
    answered_ = mesh.stages();
  } else {
    ask(0);
  }
}

void NodeSurvey::ask(int stage) {
  const Cluster::Worker& worker = mesh_->workers[stage];
  const std::vector<Device>& list = devices_.list();
  request_.stage = stage;
  request_.stages_on_host = mesh_->stages_on_host(stage);
  if (devices_.is_cuda()) {
    request_.wraps = list.empty();
    request_.device = list.empty() ? Device{Device::Kind::cuda, worker.place_on_host}
                                   : list[worker.place % list.size()];
  }
  out_->send({worker.node, host_name}, request_);
}

void NodeSurvey::receive(const Surveyed& reply) {
  measured_.at(reply.stage) = reply.capacity;
  mesh_->devices[reply.stage] = reply.device;
  mesh_->gpus[reply.stage] = reply.gpu;
  if (++answered_ < mesh_->stages() && !devices_.is_cuda()) ask(answered_);
}

std::vector<Capacity> NodeSurvey::capacities() const {
  const double fastest = std::ranges::max(measured_, {}, &Capacity::speed).speed;
  std::vector<Capacity> least(mesh_->depth());
  for (int stage = 0; stage < mesh_->stages(); ++stage) {
    auto [speed, bytes] = measured_[stage];
    const Cluster::Worker& worker = mesh_->workers[stage];
    if (devices_.is_cuda()) {
      const int64_t sharers = std::ranges::count(mesh_->gpus, mesh_->gpus[stage]);
      speed = 1 / static_cast<double>(sharers);
      bytes /= sharers;
    } else if (!worker.is_local) {
      // So short a test cannot tell a small difference from noise.
      speed = speed > 0.7 * fastest ? 1 : speed / fastest;
      bytes /= mesh_->stages_on_host(stage);
    }
    Capacity& position = least[mesh_->position_of(stage)];
    position = {std::min(position.speed, speed), std::min(position.bytes, bytes)};
  }
  return least;
}

}  // namespace troupe::pipeline
