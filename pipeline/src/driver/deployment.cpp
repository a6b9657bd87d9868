// Building the stages, and moving their state in and out.

#include "driver/deployment.hpp"

namespace troupe::pipeline {

Deployment::Deployment(Cluster& cluster, const PipeSpec& spec, const State* state, int64_t steps)
    : exchange_(&cluster.node().exchange()),
      spec_(&spec),
      coordinator_(cluster, cluster.workers(), cluster.options().replicas),
      steps_(state != nullptr ? state->steps : steps) {
  plan_ = spec.plan(coordinator_.survey(spec.devices), coordinator_.replicas(),
                    std::ssize(cluster.workers()) == cluster.size());
  Job job = spec.job;
  job.placement = plan_.placement;
  job.balance = plan_.balance;
  for (TensorInfo& info : job.inventory) info.given |= state != nullptr;
  coordinator_.start(std::move(job));
  if (state != nullptr) restore(*state);
}

void Deployment::restore(const State& state) {
  std::map<std::string, int> positions;
  for (int index = 0; const TensorInfo& info : job().inventory)
    positions[info.owner.name] = index++;
  for (size_t i = 0; i < state.items.size(); ++i) {
    const StateItem& item = state.items[i];
    assign({positions.at(item.name), state.read(i), item.slot, item.updates});
  }
  sync();
}

void Deployment::load(const Weights& weights) {
  for (int index = 0; index < std::ssize(job().inventory); ++index) {
    const auto given = weights.find(job().inventory[index].owner.name);
    if (given != weights.end()) assign({index, given->second.read().detach().to(Device{})});
  }
  sync();
}

void Deployment::assign(const Assign& assignment) {
  constexpr int64_t most_in_flight = 16 << 20;
  for (int replica = 0; replica < coordinator_.replicas(); ++replica) {
    const Job& job = coordinator_.job(replica);
    for (const int stage : job.stages_of(job.inventory[assignment.tensor])) {
      coordinator_.tell(job.stage_address(stage), assignment);
    }
  }
  assigned_bytes_ += assignment.value.bytes();
  if (assigned_bytes_ > most_in_flight) sync();
}

Tensor Deployment::fetch(int tensor) {
  const int stage = job().stage_of(job().inventory[tensor].owner.layer);
  return recovering(false, [&] {
    coordinator_.tell(job().stage_address(stage), Fetch{tensor});
    return coordinator_.await<Fetched>(1).front().value;
  });
}

std::unique_ptr<Download> Deployment::capture() {
  return std::make_unique<Download>(*exchange_, job(), steps_);
}

std::vector<Done> Deployment::sync() {
  assigned_bytes_ = 0;
  return recovering(false, [this] { return coordinator_.sync(); });
}

}  // namespace troupe::pipeline
