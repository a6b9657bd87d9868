#include "driver/coordinator.hpp"

#include <algorithm>

#include "stage/host.hpp"

namespace troupe::pipeline {
namespace {

std::vector<Cluster::Worker> by_stage(const std::vector<Cluster::Worker>& workers, int replicas) {
  std::vector<Cluster::Worker> hosts(std::max<size_t>(workers.size() / replicas, 1) * replicas);
  for (size_t stage = 0; stage < hosts.size(); ++stage) {
    hosts[stage] = workers[stage % workers.size()];
  }
  return hosts;
}

}  // namespace

Coordinator::Coordinator(Cluster& cluster, const std::vector<Cluster::Worker>& workers,
                         int replicas)
    : Inbox(cluster.node().exchange(), by_stage(workers, replicas)),
      places_(cluster.size()),
      jobs_{{.coordinator = address(),
             .workers = by_stage(workers, replicas),
             .replicas = replicas,
             .threads = cluster.options().threads}} {
  if (!cluster.node().exchange().find(host_name)) {
    throw Error("register the models before the cluster starts");
  }
}

Coordinator::~Coordinator() { tell_stages(Stop{}); }

std::vector<Capacity> Coordinator::survey(const Devices& devices) {
  jobs_[0].devices.assign(stages(), {});
  jobs_[0].uuids.assign(stages(), {});
  std::vector<Capacity> capacities = devices.is_cuda() ? survey_gpus(devices) : survey_cpus();
  const int depth = job().depth();
  for (int stage = depth; stage < stages(); ++stage) {
    Capacity& least = capacities[stage % depth];
    least = {std::min(least.speed, capacities[stage].speed),
             std::min(least.bytes, capacities[stage].bytes)};
  }
  capacities.resize(depth);
  return capacities;
}

std::vector<Capacity> Coordinator::survey_gpus(const Devices& devices) {
  Job& job = jobs_[0];
  const std::vector<Device>& list = devices.list();
  if (std::ssize(list) > places_) {
    throw InputError("{} GPUs are listed for {} stages; list fewer, or use more stages",
                     list.size(), places_);
  }
  if (job.workers.front().is_local) devices.local_stages();  // The user's mistake, not a stage's.

  for (int stage = 0; stage < stages(); ++stage) {
    const Cluster::Worker& worker = job.workers[stage];
    const Device next{Device::Kind::cuda, worker.place_on_host};
    tell({worker.node, host_name},
         Survey{address(), stage, job.threads,
                list.empty() ? next : list[worker.place % list.size()], list.empty()});
  }
  std::vector<Capacity> capacities(stages());
  for (const Surveyed& reply : await<Surveyed>(stages())) {
    capacities.at(reply.stage) = reply.capacity;
    job.devices[reply.stage] = reply.device;
    job.uuids[reply.stage] = reply.uuid;
  }
  for (int stage = 0; stage < stages(); ++stage) {
    const int64_t sharers = std::ranges::count(job.uuids, job.uuids[stage]);
    capacities[stage] = {1 / static_cast<double>(sharers), capacities[stage].bytes / sharers};
  }
  return capacities;
}

std::vector<Capacity> Coordinator::survey_cpus() {
  const std::vector<Cluster::Worker>& workers = job().workers;
  std::vector<Capacity> capacities(stages());
  if (workers.front().is_local) return capacities;

  // One at a time, because nodes may share cores.
  for (int stage = 0; stage < stages(); ++stage) {
    tell({workers[stage].node, host_name}, Survey{address(), stage, job().threads});
    capacities[stage] = await<Surveyed>(1).front().capacity;
    capacities[stage].bytes /=
        std::ranges::count(workers, workers[stage].node, &Cluster::Worker::node);
  }
  // So short a test cannot tell a small difference from noise.
  const double fastest = std::ranges::max(capacities, {}, &Capacity::speed).speed;
  for (Capacity& node : capacities)
    node.speed = node.speed > 0.7 * fastest ? 1 : node.speed / fastest;
  return capacities;
}

void Coordinator::start(Job job) {
  job.coordinator = address();
  job.workers = jobs_[0].workers;
  job.replicas = jobs_[0].replicas;
  job.threads = jobs_[0].threads;
  job.devices = jobs_[0].devices;
  job.uuids = jobs_[0].uuids;
  jobs_.assign(job.replicas, job);
  for (int replica = 0; replica < replicas(); ++replica) {
    for (int& stage : jobs_[replica].placement) stage += replica * job.depth();
  }
  for (int stage = 0; stage < stages(); ++stage) {
    tell({job.workers[stage].node, host_name}, Start{jobs_[stage / job.depth()], stage});
  }
  await<Done>(stages());
}

std::vector<NodeLoss> Coordinator::stop() {
  tell_stages(Stop{});
  return await_stop();
}

std::vector<Done> Coordinator::sync() {
  tell_stages(Sync{});
  std::vector<Done> answers = await<Done>(stages());
  std::ranges::sort(answers, {}, &Done::stage);
  return answers;
}

void Coordinator::recover(bool drop_gradients) {
  if (is_broken()) return;
  tell_stages(Reset{next_epoch(), drop_gradients});
  await<Done>(stages());
}

}  // namespace troupe::pipeline
