#include "coordinator.hpp"

#include <algorithm>

#include "host.hpp"

namespace troupe::pipeline {

Coordinator::Coordinator(Cluster& cluster)
    : cluster_(&cluster), self_(cluster.node().exchange().system()) {
  Exchange& exchange = cluster.node().exchange();
  if (!exchange.find(host_name)) throw Error("register the models before the cluster starts");
  const auto self = caf::actor_cast<caf::actor>(self_);
  job_.coordinator =
      exchange.enroll(fmt::format("pipe/{:016x}/{}", exchange.id(), self.id()), self);
  job_.workers = cluster.workers();
  job_.threads = cluster.threads();
  for (const Cluster::Worker& worker : job_.workers) exchange.watch(worker.node, self);
}

Coordinator::~Coordinator() { tell_stages(Stop{}); }

std::vector<Capacity> Coordinator::survey(const Devices& devices) {
  job_.devices.assign(stages(), {});
  job_.uuids.assign(stages(), {});
  return devices.is_cuda() ? survey_gpus(devices) : survey_cpus();
}

std::vector<Capacity> Coordinator::survey_gpus(const Devices& devices) {
  const std::vector<Device>& list = devices.list();
  if (std::ssize(list) > stages()) {
    throw InputError("{} GPUs are listed for {} stages; list fewer, or use more stages",
                     list.size(), stages());
  }
  if (job_.workers.front().is_local) devices.local_stages();  // The user's mistake, not a stage's.

  std::map<std::string, int> stages_on_host;
  for (int stage = 0; stage < stages(); ++stage) {
    const Cluster::Worker& worker = job_.workers[stage];
    const Device next{Device::Kind::cuda, stages_on_host[worker.address.host]++};
    tell({worker.node, host_name},
         Survey{job_.coordinator, stage, job_.threads,
                list.empty() ? next : list[stage % list.size()], list.empty()});
  }
  std::vector<Capacity> capacities(stages());
  for (const Surveyed& reply : await<Surveyed>(stages())) {
    capacities.at(reply.stage) = reply.capacity;
    job_.devices[reply.stage] = reply.device;
    job_.uuids[reply.stage] = reply.uuid;
  }
  for (int stage = 0; stage < stages(); ++stage) {
    const int64_t sharers = std::ranges::count(job_.uuids, job_.uuids[stage]);
    capacities[stage] = {1 / static_cast<double>(sharers), capacities[stage].bytes / sharers};
  }
  return capacities;
}

std::vector<Capacity> Coordinator::survey_cpus() {
  std::vector<Capacity> capacities(stages());
  if (stages() == 1 || job_.workers.front().is_local) return capacities;

  // One at a time, because nodes may share cores.
  for (int stage = 0; stage < stages(); ++stage) {
    tell({job_.workers[stage].node, host_name}, Survey{job_.coordinator, stage, job_.threads});
    capacities[stage] = await<Surveyed>(1).front().capacity;
  }
  // So short a test cannot tell a small difference from noise.
  const double fastest = std::ranges::max(capacities, {}, &Capacity::speed).speed;
  for (Capacity& node : capacities)
    node.speed = node.speed > 0.7 * fastest ? 1 : node.speed / fastest;
  return capacities;
}

void Coordinator::start(Job job) {
  job.coordinator = job_.coordinator;
  job.workers = job_.workers;
  job.threads = job_.threads;
  job.devices = job_.devices;
  job.uuids = job_.uuids;
  job_ = std::move(job);
  for (int stage = 0; stage < stages(); ++stage) {
    tell({job_.workers[stage].node, host_name}, Start{job_, stage});
  }
  await<Done>(stages());
}

std::vector<Done> Coordinator::sync() {
  tell_stages(Sync{});
  std::vector<Done> answers = await<Done>(stages());
  std::ranges::sort(answers, {}, &Done::stage);
  return answers;
}

void Coordinator::recover(bool drop_gradients) {
  if (fatal_) return;
  tell_stages(Reset{++epoch_, drop_gradients});
  await<Done>(stages());
}

void Coordinator::check_usable() const {
  if (fatal_) std::rethrow_exception(fatal_);
}

void Coordinator::raise(const Failure& failure) {
  if (!failure.fatal && failure.epoch != epoch_) return;
  const auto error = std::make_exception_ptr(StageError(
      "stage {}, on {}: {}", failure.stage, job_.workers.at(failure.stage).name, failure.cause));
  if (failure.fatal) fatal_ = error;
  std::rethrow_exception(error);
}

void Coordinator::lose(const NodeLost& lost) {
  const auto worker = std::ranges::find(job_.workers, lost.node, &Cluster::Worker::node);
  const auto stage = static_cast<size_t>(worker - job_.workers.begin());
  const std::string fate = cluster_->fate(stage);
  fatal_ = std::make_exception_ptr(NodeError("stage {}, on {}, is lost: {}", stage,
                                             job_.workers.at(stage).name,
                                             fate.empty() ? lost.cause : fate));
}

}  // namespace troupe::pipeline
