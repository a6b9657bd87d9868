#include "deployment/backups.hpp"

#include <algorithm>

#include "planning/pipe_spec.hpp"

namespace troupe::pipeline {
namespace {

bool has_replicas_elsewhere(const Mesh& mesh) {
  for (int stage = 0; stage < mesh.depth(); ++stage) {
    const auto is_elsewhere = [&](int replica) {
      return mesh.workers[replica].node != mesh.workers[stage].node;
    };
    if (std::ranges::none_of(mesh.replicas_of(stage), is_elsewhere)) return false;
  }
  return true;
}

/// A node on another machine if there is one, or else any other node.
std::optional<Cluster::Worker> choose_holder(const Mesh& mesh, int stage) {
  const Cluster::Worker& own = mesh.workers[stage];
  std::optional<Cluster::Worker> neighbour;
  // Starting a whole machine further on spreads its stages' backups over the next one's nodes.
  const int first = stage + mesh.stages_on_host(stage);
  for (int i = 0; i < mesh.stages() && !own.is_local; ++i) {
    const Cluster::Worker& other = mesh.workers[(first + i) % mesh.stages()];
    if (other.address.host != own.address.host) return other;
    if (!neighbour && other.node != own.node) neighbour = other;
  }
  return neighbour;
}

}  // namespace

Backups::Backups(Outbox& out, const Job& job, const DriverSettings& settings,
                 const NodeSurvey& survey, const Plan& plan, const Version& version)
    : out_(&out), job_(&job), settings_(&settings) {
  if (settings.recovery.attempts == 0 || has_replicas_elsewhere(job.mesh)) return;
  const Cluster::Worker driver{.node = out.self.node, .name = "the driver"};
  for (int stage = 0; stage < job.mesh.depth(); ++stage) {
    sources_.push_back({.stage = stage,
                        .holder = choose_holder(job.mesh, stage).value_or(driver),
                        .link = survey.capacity_of(stage).link});
  }
  std::vector<double> bytes(sources_.size());
  for (int tensor = 0; const TensorInfo& info : job.inventory) {
    const int stage = job.stage_of(info.owner.layer);
    sources_[stage].tensors.push_back(tensor++);
    bytes[stage] += is_frozen(info) ? 0 : static_cast<double>(info.state_bytes());
    most_bytes_ = std::max(most_bytes_, bytes[stage]);
  }
  for (const Source& source : sources_) {
    const double seconds = 2 * source.link.latency + bytes[source.stage] / source.link.bandwidth;
    last_seconds_.fill(std::max(last_seconds_[0], seconds));
    // Beside a GPU a CPU counts as slow, but that says nothing of how fast it copies.
    if (job.mesh.uses_gpus()) continue;
    least_speed_ = std::min(least_speed_, survey.capacity_of(source.stage).speed);
  }
  if (!fits(survey, plan, version)) sources_.clear();
}

bool Backups::fits(const NodeSurvey& survey, const Plan& plan, const Version& version) const {
  std::map<NodeId, int64_t> needed;
  for (const Source& source : sources_) {
    for (const int tensor : source.tensors) {
      const TensorInfo& info = job_->inventory[tensor];
      if (is_frozen(info) && settings_->can_remake(version.key(tensor))) continue;
      needed[source.holder.node] += (is_frozen(info) ? 1 : 2) * info.state_bytes();
      if (is_frozen(info) || !keeps_own_copy(source)) continue;
      needed[job_->mesh.workers[source.stage].node] += 2 * info.state_bytes();
    }
  }
  const auto usual_limit = [&](NodeId node) {
    const Mesh& mesh = job_->mesh;
    if (const int stage = mesh.stage_on(node); node != out_->self.node) {
      const int64_t planned = plan.timeline.stages[mesh.position_of(stage)].peak_bytes;
      return survey.spare_host_bytes(stage, planned) / 2;
    }
    const int64_t free = settings_->free_bytes;
    return std::min(driver_backup_limit(job_->inventory), free > 0 ? free / 4 : INT64_MAX);
  };
  return std::ranges::all_of(needed, [&](const auto& node) {
    return node.second <= settings_->recovery.backup_bytes.value_or(usual_limit(node.first));
  });
}

std::vector<StateKey> Backups::keys_of(const Source& source, const Version& version) const {
  std::vector<StateKey> keys;
  for (const int tensor : source.tensors) {
    if (!settings_->can_remake(version.key(tensor))) keys.push_back(version.key(tensor));
  }
  return keys;
}

void Backups::begin_from(const Version& version, const StateMap& nodes) {
  for (Source& source : sources_) {
    for (const StateKey& key : keys_of(source, version)) {
      if (nodes.find(key, source.holder.node)) source.at_holder.insert(key);
    }
  }
  retain_only(version);
  last_change_ = last_begun_ = out_->now;
  if (!sources_.empty()) begin(version);
}

// A stage's node spends processor time to copy, encrypt and decrypt. The transfer itself overlaps
// with the next step, and delays only what waits for its pieces on the link. The quicker of the
// last two counts, so that one pause does not put off the next.
double Backups::cost() const {
  constexpr double bytes_per_second = 500e6;
  constexpr double contention = 0.1;
  return most_bytes_ / (bytes_per_second * least_speed_) +
         contention * std::ranges::min(last_seconds_);
}

void Backups::after_change(const Version& version) {
  constexpr double negligible = 1e-3;
  constexpr double share = 0.05;
  // A large state misses the processor's caches, and costs about half as much again as estimated.
  constexpr double share_if_large = 0.03;
  const double step = out_->now - std::exchange(last_change_, out_->now);
  if (sources_.empty() || pending_ || out_->now < paused_until_) return;
  keeps_up_ = cost() <= std::max(negligible, share * step);
  if (keeps_up_ || cost() <= share_if_large * (out_->now - last_begun_)) begin(version);
}

void Backups::begin(const Version& version) {
  constexpr double seconds_per_piece = 0.01;
  for (const Source& source : sources_) {
    LendState request{keys_of(source, version)};
    SendState send{.driver = out_->self, .run = job_->run, .to = source.holder};
    std::ranges::copy_if(request.keys, std::back_inserter(send.keys),
                         [&](const StateKey& key) { return !source.at_holder.contains(key); });
    if (!keeps_own_copy(source)) request.keys = send.keys;
    if (!send.keys.empty()) {
      send.piece_bytes = static_cast<int64_t>(std::clamp(
          source.link.bandwidth * seconds_per_piece, 16e3, static_cast<double>(send.piece_bytes)));
      awaited_.insert(send.id = out_->new_id());
      request.send = std::move(send);
    }
    if (!request.keys.empty()) out_->send(job_->stage_address(source.stage), std::move(request));
  }
  last_begun_ = out_->now;
  (awaited_.empty() ? complete_ : pending_) = version;
}

// A link that only backups use may be cut without harm to the job, so a failure is no loss.
void Backups::receive(const StateSent& reply) {
  if (awaited_.erase(reply.id) == 0) return;
  if (!reply.failure.empty() || !reply.missing.empty()) {
    awaited_.clear();
    paused_until_ = out_->now + 6 * settings_->patience;
  } else if (awaited_.empty()) {
    complete_ = pending_;
    last_seconds_ = {last_seconds_[1], out_->now - last_begun_};
  } else {
    return;
  }
  pending_.reset();
  for (Source& source : sources_) {
    const auto keys = complete_ ? keys_of(source, *complete_) : std::vector<StateKey>();
    source.at_holder = {keys.begin(), keys.end()};
  }
  retain_only(complete_);
}

void Backups::retain_only(const std::optional<Version>& version) {
  std::map<NodeId, std::vector<StateKey>> kept{{out_->self.node, {}}};
  for (const NodeId node : job_->mesh.nodes()) kept[node];
  for (const Source& source : sources_) {
    for (const StateKey& key : version ? keys_of(source, *version) : std::vector<StateKey>()) {
      kept[source.holder.node].push_back(key);
      if (keeps_own_copy(source)) kept[job_->mesh.workers[source.stage].node].push_back(key);
    }
  }
  const uint64_t id = out_->new_id();
  for (auto& [node, keys] : kept) {
    RetainState request{job_->run, id, std::move(keys)};
    if (!request.keys.empty()) request.versions = {version->id};
    out_->send({node, keeper_name}, std::move(request));
  }
}

std::set<uint64_t> Backups::versions() const {
  std::set<uint64_t> ids;
  for (const std::optional<Version>* version : {&complete_, &pending_}) {
    if (*version) ids.insert((*version)->id);
  }
  return ids;
}

}  // namespace troupe::pipeline
