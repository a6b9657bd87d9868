// Choosing the cuts, and noticing when others would be better.

#include <algorithm>

#include "deployment/deployment.hpp"

namespace troupe::pipeline {
namespace {

/// Frozen tensors do not count, since they never change.
const TensorInfo* tensor_on_cpu_and_gpu(const Job& job) {
  for (int tensor = 0; job.mesh.uses_gpus() && tensor < std::ssize(job.inventory); ++tensor) {
    std::set<Device::Kind> kinds;
    for (const int stage : holders_in(job, tensor)) kinds.insert(job.mesh.devices[stage].kind);
    if (kinds.size() > 1 && !is_frozen(job.inventory[tensor])) return &job.inventory[tensor];
  }
  return nullptr;
}

}  // namespace

void Deployment::choose_plan(bool is_whole_cluster) {
  const auto take = [this](Plan plan) {
    plan_ = std::move(plan);
    job_.placement = plan_.placement;
    job_.balance = plan_.balance;
  };
  is_whole_cluster_ = is_whole_cluster;
  take(spec_->plan(survey_.capacities(), job_.mesh.replicas, is_whole_cluster));

  // ZB-V has the first and the last layer on one stage, and those are what models tie.
  PlanOptions wishes = spec_->wishes;
  const bool may_fold = !wishes.schedule && wishes.balance.empty() && job_.mesh.replicas == 1 &&
                        std::ssize(spec_->costs) >= 2 * int64_t{job_.mesh.depth()};
  if (may_fold && tensor_on_cpu_and_gpu(job_) != nullptr) {
    wishes.schedule = schedules::zb_v;
    take(make_plan(spec_->costs, survey_.capacities(), wishes));
  }
  if (const TensorInfo* tensor = tensor_on_cpu_and_gpu(job_)) {
    throw InputError(
        "'{}' would have copies on a CPU and on a GPU, which round differently and would drift "
        "apart; give a stage's replicas one kind of device, and likewise the stages that share a "
        "tied weight",
        tensor->owner.name);
  }
  phase_ = Phase::planned;
}

bool Deployment::has_room(const Version& version, const StateMap& nodes) const {
  std::map<NodeId, int64_t> bytes;
  for (const auto& [node, keys] : nodes.in_memory()) {
    for (const StateKey& key : keys) bytes[node] += job_.inventory[key.tensor].state_bytes();
  }
  for (int tensor = 0; tensor < std::ssize(job_.inventory); ++tensor) {
    for (const int stage : holders_in(job_, tensor)) {
      const NodeId node = job_.mesh.workers[stage].node;
      const auto own = nodes.find(version.key(tensor), node);
      if (!bytes.contains(node) || (own && !own->is_cached)) continue;
      bytes[node] += job_.inventory[tensor].state_bytes();
    }
  }
  return std::ranges::all_of(bytes, [&](const auto& node) {
    const int stage = job_.mesh.stage_on(node.first);
    return stage < 0 || node.second <= survey_.spare_host_bytes(stage, 0);
  });
}

bool Deployment::is_crowded() const {
  for (int stage = 0; stage < job_.mesh.stages(); ++stage) {
    const int64_t planned = plan_.timeline.stages[job_.mesh.position_of(stage)].peak_bytes;
    if (survey_.spare_host_bytes(stage, planned) < planned) return true;
  }
  return false;
}

// A GPU's profile tells when its work was issued, and not how long that took.
void Deployment::watch_speeds() {
  const Mesh& mesh = job_.mesh;
  const bool has_given_cuts = is_whole_cluster_ && !spec_->wishes.balance.empty();
  if (mesh.depth() == 1 || mesh.uses_gpus() || has_given_cuts) return;
  const std::vector<Capacity> positions = survey_.capacities();
  std::vector<double> work;
  std::vector<double> speeds;
  for (int stage = 0; stage < mesh.stages(); ++stage) {
    const int position = mesh.position_of(stage);
    work.push_back(plan_.timeline.stages[position].busy * positions[position].speed);
    speeds.push_back(survey_.capacity_of(stage).speed);
  }
  speeds_.emplace(std::move(work), std::move(speeds));
}

std::optional<std::string> Deployment::take_imbalance() try {
  constexpr double least_gain = 1.08;
  const std::optional<std::vector<double>> speeds = speeds_ ? speeds_->take_change() : std::nullopt;
  if (!speeds) return std::nullopt;
  const Mesh& mesh = job_.mesh;
  std::vector<Capacity> stages(mesh.stages());
  for (int stage = 0; stage < mesh.stages(); ++stage) {
    stages[stage] = survey_.capacity_of(stage);
    stages[stage].speed = (*speeds)[stage];
  }
  const std::vector<Capacity> positions = by_position(stages, mesh);
  const PlanOptions as_now{(spec_->wishes.microbatches + mesh.replicas - 1) / mesh.replicas,
                           plan_.schedule, plan_.balance, spec_->wishes.recompute};
  const double gain = make_plan(spec_->costs, positions, as_now).timeline.duration /
                      spec_->plan(positions, mesh.replicas, is_whole_cluster_).timeline.duration;
  if (!(gain >= least_gain)) return std::nullopt;

  for (int stage = 0; stage < mesh.stages(); ++stage) {
    measurements_->speeds[mesh.workers[stage].node] = (*speeds)[stage];
  }
  const auto slowest = std::ranges::min_element(*speeds);
  if (*slowest > 0.8) {
    return fmt::format(
        "the nodes are about equally fast now, so other cuts should be {:.0f}% faster",
        100 * (gain - 1));
  }
  return fmt::format(
      "the slowest, {}, has {:.0f}% of the fastest's speed, so other cuts should be {:.0f}% faster",
      mesh.workers[slowest - speeds->begin()].name, 100 * *slowest, 100 * (gain - 1));
} catch (const Error&) {
  return std::nullopt;  // No other plan fits.
}

}  // namespace troupe::pipeline
