// The driver from having no stages to having them at the present state: on which nodes, and from
// what.

#include <ranges>

#include <fmt/ranges.h>

#include "checkpoint/folder.hpp"
#include "driver/driver.hpp"
#include "protocol/exit_reason.hpp"

namespace troupe::pipeline {
namespace {

std::string layout_of(const Job& job) {
  const Mesh& mesh = job.mesh;
  return fmt::format("{}{} stage{} with layers cut as {}",
                     mesh.replicas > 1 ? fmt::format("{} replicas of ", mesh.replicas) : "",
                     mesh.depth(), mesh.depth() > 1 ? "s" : "", fmt::join(job.balance, ","));
}

std::vector<NodeId> ids_of(const std::vector<Cluster::Worker>& workers) {
  std::vector<NodeId> ids(workers.size());
  std::ranges::transform(workers, ids.begin(), &Cluster::Worker::node);
  return ids;
}

}  // namespace

bool Driver::when_stopped() {
  if (!call_) return false;
  if (!call_->operation && (is_saved() || !checkpoints_.must_finish)) {
    return reply(call_->checkpoint ? std::exchange(checkpoints_.error, nullptr) : nullptr);
  }
  return journal_.bases().empty() ? fail_for_lack_of_base() : enter(State::choosing);
}

bool Driver::fail_for_lack_of_base() {
  return fail_with(std::make_exception_ptr(
      Error("the steps so far cannot be replayed{}",
            has_folder() ? "" : "; give the pipe a folder for checkpoints")));
}

// At the start, more nodes than layers are the user's mistake. Later they are spares.
int Driver::most_depth() const {
  return has_started_ || settings_.is_elastic ? static_cast<int>(spec_->costs.size()) : INT_MAX;
}

bool Driver::when_choosing() {
  if (!membership_.is_settled() || out_.now < recovery_.next_start) return false;
  auto workers = membership_.choose(recovery_.wait_deadline.has_value());
  if (out_.now < recovery_.grace_end && workers.size() < recovery_.nodes_before) return false;
  if (workers.empty() && membership_.awaits_newcomers()) return false;
  recovery_.tried = ids_of(workers);
  if (move_.is_back_to_save) workers = membership_.choose(true, stores_.nodes());
  if (workers.empty()) return wait_for_nodes("no node is left");

  recovery_.newcomers.clear();
  for (const auto& [worker, has_served] : membership_.adopt(workers)) {
    recovery_.newcomers.push_back(worker);
    if (worker.is_local) continue;
    ++progress_.joins;
    announce(has_served ? PipeEvent::Kind::reunion : PipeEvent::Kind::join,
             worker.name + (has_served ? " is back" : " has joined"));
  }
  const int stages = Mesh::over(workers, settings_.replicas, most_depth()).stages();
  deployment_.emplace(
      out_, *spec_, settings_, measurements_,
      Mesh::over(membership_.arrange(workers, stages), settings_.replicas, most_depth()));
  return enter(State::surveying);
}

// Nodes that are leaving stay until the state that only they may have is on the disk.
bool Driver::wait_for_nodes(std::string reason) {
  std::set<NodeId> leaving = membership_.leaving();
  std::erase_if(leaving, [this](NodeId node) { return !stores_.nodes().contains(node); });
  move_.is_back_to_save = !move_.is_back_to_save && !leaving.empty() && !is_safe();
  if (move_.is_back_to_save) return enter(State::choosing);
  stores_.release(leaving);

  const double seconds = std::chrono::duration<double>(settings_.recovery.wait_for_nodes).count();
  if (!recovery_.wait_deadline) recovery_.wait_deadline = out_.wake_in(seconds);
  recovery_.shortage = std::move(reason);
  return enter(State::waiting);
}

bool Driver::when_waiting() {
  if (ids_of(membership_.choose(true)) != recovery_.tried) return enter(State::choosing);
  for (const NodeId node : membership_.leaving()) {
    if (stores_.nodes().contains(node)) stores_.release({node});
  }
  signal_ = call_->signal;  // A call that is only to save and stop does not wait for nodes.
  if (signal_ != 0) return true;
  const double left = *recovery_.wait_deadline - out_.now;
  if (left <= 0) return fail_with(std::make_exception_ptr(NodeError(recovery_.shortage)));
  if (std::exchange(recovery_.announced_shortage, recovery_.shortage) != recovery_.shortage) {
    announce(
        PipeEvent::Kind::warning,
        fmt::format("{}; waiting up to {:.0f} s for a node to return", recovery_.shortage, left));
  }
  return false;
}

bool Driver::when_surveying() {
  if (!deployment_->is_surveyed()) return false;
  const Mesh& mesh = deployment_->job().mesh;
  const auto first_depth = static_cast<int>(first_size_) / settings_.replicas;
  try {
    deployment_->choose_plan(membership_.in_service().size() >= first_size_ &&
                             mesh.depth() == std::max(first_depth, 1));
  } catch (const TooFewNodes& shortage) {
    deployment_.reset();
    // A newcomer may be too small for even one layer, and must not stop a job that was running.
    const bool may_go_back = std::exchange(move_.is_optional, false) && move_.is_under_way;
    if (!may_go_back || recovery_.newcomers.empty()) return wait_for_nodes(shortage.what());
    for (const Cluster::Worker& worker : recovery_.newcomers) membership_.lose(worker.node);
    return enter(State::choosing);
  } catch (...) {
    return fail_with(std::current_exception());
  }
  if (const std::string links = mesh.describe_gpu_links();
      std::exchange(announced_gpu_links_, links) != links && !links.empty()) {
    announce(PipeEvent::Kind::warning, links);
  }
  stores_.list(membership_.staying(), settings_.may_attach);
  return enter(State::locating);
}

// The newest base that can be had costs the least replay.
bool Driver::when_locating() {
  if (!stores_.are_listed()) return false;
  StateMap& contents = stores_.contents();
  const std::set<NodeId> chosen = deployment_->job().mesh.nodes();
  for (const NodeId node : stores_.nodes()) {
    if (!chosen.contains(node) && membership_.is_cut(node, chosen)) contents.remove(node);
  }
  if (std::optional<Version> kept = newest_kept_version()) {
    return build_from({Journal::Base::Kind::memory, *std::move(kept), journal_.end()});
  }
  for (const Journal::Base& base : std::views::reverse(journal_.bases())) {
    if (contents.has_all_of(base.version, settings_)) return build_from(base);
    if (base.kind != Journal::Base::Kind::checkpoint) continue;
    recovery_.base = base;
    out_.emit(OpenCheckpoint{recovery_.read_id = out_.new_id(), base.version.steps});
    return enter(State::opening);
  }
  return fail_for_lack_of_base();
}

std::optional<Version> Driver::newest_kept_version() {
  std::optional<Version> newest;
  for (const auto& [id, version] : stores_.contents().versions()) {
    if (!settings_.may_attach || version.start + 1 < settings_.start) continue;
    if (version.steps <= (newest ? newest->steps : steps_)) continue;
    if (stores_.contents().has_all_of(version, settings_)) newest = version;
  }
  return newest;
}

// No journal leads from the checkpoint to the state that the nodes have kept, so that state becomes
// the only base. The caller's next request is for a checkpoint of it.
void Driver::attach_to(const Journal::Base& kept) {
  for (size_t i = 0; const TensorInfo& info : spec_->job.inventory) {
    if (kept.version.origins[i] != settings_.source_origins[i]) {
      checkpoints_.sourced.erase(info.owner.name);
    }
    ++i;
  }
  steps_ = kept.version.steps;
  saved_changes_.reset();
  journal_.drop_all_bases();
  journal_.add_base(kept);
}

void Driver::on_read(ReadDone read) {
  if (read.id != recovery_.read_id) {
    if (deployment_) deployment_->receive(read);
    return;
  }
  recovery_.read_id = 0;
  const int64_t steps = recovery_.base.version.steps;
  if (state_ == State::opening && read.error) {
    out_.emit(damage_warning(settings_.folder, steps, error_text(read.error)));
    journal_.drop_checkpoint(steps);
    saved_changes_.reset();
    checkpoints_.newest.reset();
    enter(State::locating);
  } else if (state_ == State::opening) {
    checkpoints_.newest = steps;
    build_from(recovery_.base, std::move(read));
  } else if (read.error) {
    fail_with(read.error);
  } else {
    const auto& rates = std::get<FitSteps>(journal_.at(recovery_.replayed)).rates;
    const auto lr = rates ? std::optional((*rates)(deployment_->steps() + 1)) : std::nullopt;
    deployment_->begin(RunBatch::train_step(read.batch, lr));
  }
}

// The nodes also keep older backups, in case this attempt fails. If they have no room for both
// their old layers and their new ones, they keep nothing, and the disk serves.
bool Driver::build_from(const Journal::Base& base, ReadDone checkpoint) {
  std::vector<Version> kept{base.version};
  for (const Journal::Base& other : journal_.bases()) {
    if (other.is_durable() || other.version.steps > base.version.steps) continue;
    kept.push_back(other.version);
  }
  StateMap& contents = stores_.contents();
  contents.retain(kept);
  if (journal_.has_durable_base() && !deployment_->has_room(base.version, contents)) {
    contents.retain({});
    return enter(State::locating);
  }
  stores_.free_the_rest(kept);
  recovery_.base = base;
  recovery_.replayed = base.position;
  deployment_->start(
      {base.version, contents, std::move(checkpoint.items), std::move(checkpoint.spans)});
  return enter(State::building);
}

bool Driver::when_building() {
  recovery_.lost_state = deployment_->lost_state();
  if (recovery_.lost_state) return stop_stages();
  const std::optional<Outcome> outcome = deployment_->take_outcome();
  if (!outcome) return false;
  if (outcome->error) return fail_with(outcome->error);

  if (std::exchange(settings_.may_attach, false) && recovery_.base.version.steps > steps_) {
    attach_to(recovery_.base);
  }
  std::set<NodeId> unused = stores_.nodes();
  for (const NodeId node : deployment_->job().mesh.nodes()) unused.erase(node);
  unused.erase(out_.self.node);
  stores_.release(unused);
  add_base_in_memory(recovery_.base.position);
  if (move_.is_under_way) move_.seconds = out_.now - move_.begun;
  move_.rebalance_not_before = out_.now + 10 * move_.seconds;
  recovery_.wait_deadline.reset();
  recovery_.announced_shortage.clear();
  announce_deployment();
  return enter(State::replaying);
}

void Driver::announce_deployment() {
  const Job& job = deployment_->job();
  out_.emit(InService{membership_.in_service()});
  out_.emit(Deployed{deployment_->plan(), job.mesh});
  const std::string& sources = deployment_->sources();
  if (has_started_) {
    ++progress_.moves;
    const int64_t step = deployment_->steps();
    announce(PipeEvent::Kind::rollback,
             fmt::format("going on from step {}, on {}{}{}", step, layout_of(job),
                         sources.empty() ? "" : "; ", sources),
             step);
  } else if (!job.mesh.is_local() && !sources.empty()) {
    announce(PipeEvent::Kind::weights, "the stages have their weights: " + sources);
  }
  deployment_->report(progress_);
}

bool Driver::when_replaying() {
  if (std::optional<Outcome> outcome = take_outcome()) {
    if (outcome->error) return fail_with(outcome->error);
    const Operation& entry = journal_.at(recovery_.replayed);
    const Effect effect = effect_of(entry);
    if (effect == Effect::weights) deployment_->label(std::get<LoadState>(entry));
    if (!holds<FitSteps>(entry)) ++recovery_.replayed;
    if (effect == Effect::step || effect == Effect::weights) add_base_in_memory(recovery_.replayed);
    if (outcome->step.step > 0) out_.emit(std::move(outcome->step));
  }
  if (deployment_->phase() != Deployment::Phase::idle || recovery_.read_id != 0) return false;
  if (recovery_.replayed == journal_.end()) {
    recovery_.cause.clear();
    move_.is_under_way = false;
    return enter(State::ready);
  }

  const Operation& entry = journal_.at(recovery_.replayed);
  const auto* fit = std::get_if<FitSteps>(&entry);
  if (fit != nullptr && deployment_->steps() < fit->last) {
    out_.emit(ReadBatch{recovery_.read_id = out_.new_id(), deployment_->steps()});
    return false;
  }
  if (fit == nullptr) deployment_->begin(entry);
  if (fit != nullptr || holds<DropForward>(entry)) ++recovery_.replayed;
  return true;
}

}  // namespace troupe::pipeline
