// The driver when nodes and links are lost, and when they return.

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

void Driver::on_node_lost(const NodeLost& lost) {
  const bool has_left = state_ == State::stopping && membership_.leaving().contains(lost.node);
  membership_.lose(lost.node);
  if (!deployment_ || deployment_->job().mesh.stage_on(lost.node) < 0) return;
  deployment_->give_up_on(lost.node);
  if (!has_left) recovery_.lost_nodes.push_back(lost);
  stop_stages();
}

// One report is enough, since all the links are then probed.
void Driver::on_peer_lost(const PeerLost& lost) {
  if (!deployment_ || !deployment_->owns(lost.epoch) || state_ == State::stopping) return;
  recovery_.lost_link = lost;
  stop_stages();
}

// The node may be killed before the stages can move, so their state is saved at once.
void Driver::on_leaving(NodeId node) {
  const std::optional<Cluster::Worker> worker = membership_.mark_leaving(node);
  if (!worker) return;
  announce(PipeEvent::Kind::warning, worker->name + " is shutting down");
  checkpoints_.must_begin |= has_folder();
}

// A node that refuses to take part in a recovery is left out. Any other failure that a stage cannot
// survive would only happen again.
void Driver::on_failure(const Failure& failure) {
  if (!deployment_ || deployment_->reset_after(failure)) return;
  const Mesh& mesh = deployment_->job().mesh;
  const StageError error("{}: {}", mesh.describe(failure.stage), failure.cause);
  const Cluster::Worker& worker = mesh.workers[failure.stage];
  const bool is_refusal = failure.busy || deployment_->phase() == Deployment::Phase::surveying;
  if (has_started_ && is_refusal && !worker.is_local) {
    announce(PipeEvent::Kind::loss, error.what());
    membership_.lose(worker.node);
    stop_stages();
  } else {
    fail_with(std::make_exception_ptr(error));
  }
}

// A checkpoint that the failure cuts short is written again before the next step. So a checkpoint
// that always kills a node uses up the attempts, and cannot send the job back for ever.
bool Driver::stop_stages() {
  recovery_.read_id = 0;
  if (state_ == State::stopping || state_ == State::failed) return true;
  if (!deployment_) return enter(State::stopped);
  if (writer_.is_reading()) checkpoints_.must_finish = has_folder();
  writer_.cancel();
  recovery_.was_surveying = deployment_->phase() == Deployment::Phase::surveying;
  deployment_->stop();
  // A stage stops only after its present task. One that takes longer than this is left behind.
  recovery_.stop_deadline = out_.wake_in(std::max(60.0, 2 * settings_.patience));
  return enter(State::stopping);
}

// Blame waits until now, when each node has either answered or been lost. A stage that has lost a
// dead peer says nothing about the links between the living.
bool Driver::when_stopping() {
  if (!writer_.is_idle()) return false;
  if (!deployment_->has_stopped() && out_.now < recovery_.stop_deadline) return false;
  const Mesh mesh = deployment_->job().mesh;
  deployment_.reset();

  std::vector<std::string> causes;
  const std::vector<NodeLost> nodes = std::exchange(recovery_.lost_nodes, {});
  causes.reserve(nodes.size() + 1);
  for (const auto& [node, cause] : nodes) {
    causes.push_back(fmt::format("{}, is lost: {}", mesh.describe(mesh.stage_on(node)), cause));
  }
  const auto lives = [&](NodeId id) { return std::ranges::count(nodes, id, &NodeLost::node) == 0; };
  const std::optional<PeerLost> link = std::exchange(recovery_.lost_link, {});
  const bool is_cut = link && lives(link->peer) && lives(mesh.workers.at(link->stage).node);
  if (is_cut) {
    causes.push_back(fmt::format("the link from {}, to {}, is lost: {}", mesh.describe(link->stage),
                                 mesh.describe(mesh.stage_on(link->peer)), link->cause));
  }
  if (causes.empty()) return enter(State::stopped);

  recovery_.cause = causes.front();
  recovery_.is_moving = false;
  out_.emit(InService{membership_.in_service()});
  // A node that the user has named and that fails at once is a mistake to report, and not to hide.
  if (!can_recover() || (!has_started_ && !mesh.workers.front().is_local)) {
    return fail_for_loss(recovery_.cause);
  }
  if (is_cut) membership_.suspect_links();
  for (std::string& cause : causes) announce(PipeEvent::Kind::loss, std::move(cause));
  // Machines often fail together, a moment apart, which must not use up the attempts. So each
  // further recovery waits longer, and a remote node that is lost before it has a stage uses none.
  const double pause = 0.1 * ((1 << std::min(recovery_.count, 10)) - 1);
  recovery_.next_start = out_.wake_in(std::min(pause, settings_.patience));
  if (!recovery_.was_surveying || mesh.workers.front().is_local) ++recovery_.count;
  if (recovery_.count <= settings_.recovery.attempts) return enter(State::stopped);
  return fail_for_loss(fmt::format("{}; {} recoveries have not brought the job any further",
                                   recovery_.cause, settings_.recovery.attempts));
}

bool Driver::when_stopped() {
  if (!call_) return false;
  if (!call_->operation && (is_saved() || !checkpoints_.must_finish)) {
    return reply(call_->checkpoint ? std::exchange(checkpoints_.error, nullptr) : nullptr);
  }
  if (journal_.bases().empty()) {
    return fail_with(std::make_exception_ptr(
        Error("the steps so far cannot be replayed{}",
              has_folder() ? "" : "; give the pipe a folder for checkpoints")));
  }
  std::tie(recovery_.base, recovery_.replayed) = *journal_.bases().rbegin();
  recovery_.restore.reset();
  if (recovery_.base == Journal::start) return enter(State::choosing);
  out_.emit(OpenCheckpoint{recovery_.read_id = out_.new_id(), recovery_.base});
  return enter(State::opening);
}

void Driver::on_read(ReadDone read) {
  if (read.id != recovery_.read_id) {
    if (deployment_) deployment_->receive(read);
    return;
  }
  recovery_.read_id = 0;
  if (state_ == State::opening && read.error) {
    out_.emit(damage_warning(settings_.folder, recovery_.base, error_text(read.error)));
    journal_.drop_base(recovery_.base);
    saved_changes_.reset();
    checkpoints_.newest.reset();
    enter(State::stopped);
  } else if (state_ == State::opening) {
    checkpoints_.newest = recovery_.base;
    recovery_.restore = {
        .items = read.items, .weights = settings_.source, .from_checkpoint = read.items.size()};
    std::ranges::move(read.sourced, std::back_inserter(recovery_.restore->items));
    enter(State::choosing);
  } else if (read.error) {
    fail_with(read.error);
  } else {
    const auto& rates = std::get<FitSteps>(journal_.at(recovery_.replayed)).rates;
    const auto lr = rates ? std::optional((*rates)(deployment_->steps() + 1)) : std::nullopt;
    deployment_->begin(RunBatch::train_step(read.batch, lr));
  }
}

bool Driver::when_choosing() {
  if (!membership_.is_settled() || out_.now < recovery_.next_start) return false;
  const auto workers = membership_.choose(recovery_.wait_deadline.has_value());
  recovery_.tried = ids_of(workers);
  if (workers.empty()) return wait_for_nodes("no node is left");
  recovery_.newcomers = membership_.adopt(workers);
  for (const Cluster::Worker& worker : recovery_.newcomers) {
    if (!worker.is_local) announce(PipeEvent::Kind::reunion, worker.name + " is back");
  }
  deployment_.emplace(out_, *spec_, Mesh::over(workers, settings_.replicas),
                      workers.size() == settings_.places.size(),
                      recovery_.restore ? recovery_.base : settings_.steps, recovery_.restore);
  return enter(State::building);
}

bool Driver::wait_for_nodes(std::string reason) {
  const double seconds = std::chrono::duration<double>(settings_.recovery.wait_for_nodes).count();
  if (!recovery_.wait_deadline) recovery_.wait_deadline = out_.wake_in(seconds);
  recovery_.shortage = std::move(reason);
  return enter(State::waiting);
}

bool Driver::when_waiting() {
  if (ids_of(membership_.choose(true)) != recovery_.tried) return enter(State::choosing);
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

bool Driver::when_building() {
  try {
    if (deployment_->is_surveyed()) deployment_->start();
  } catch (const TooFewNodes& shortage) {
    deployment_.reset();
    if (!std::exchange(recovery_.is_moving, false)) return wait_for_nodes(shortage.what());
    for (const Cluster::Worker& worker : recovery_.newcomers) membership_.lose(worker.node);
    return enter(State::choosing);
  } catch (...) {
    return fail_with(std::current_exception());
  }
  const std::optional<Outcome> outcome = deployment_->take_outcome();
  if (!outcome) return false;
  if (outcome->error) return fail_with(outcome->error);

  recovery_.is_moving = false;
  recovery_.wait_deadline.reset();
  recovery_.announced_shortage.clear();
  out_.emit(InService{membership_.in_service()});
  out_.emit(Deployed{deployment_->plan(), deployment_->job().mesh});
  if (has_started_) {
    const int64_t step = deployment_->steps();
    announce(PipeEvent::Kind::rollback,
             fmt::format("going on from step {}, on {}", step, layout_of(deployment_->job())),
             step);
  }
  return enter(State::replaying);
}

bool Driver::when_replaying() {
  if (std::optional<Outcome> outcome = take_outcome()) {
    if (outcome->error) return fail_with(outcome->error);
    if (outcome->step.step > 0) out_.emit(std::move(outcome->step));
  }
  if (deployment_->phase() != Deployment::Phase::idle || recovery_.read_id != 0) return false;
  if (recovery_.replayed == journal_.end()) {
    recovery_.cause.clear();
    return enter(State::ready);
  }

  const Operation& entry = journal_.at(recovery_.replayed);
  const auto* fit = std::get_if<FitSteps>(&entry);
  if (fit != nullptr && deployment_->steps() < fit->last) {
    out_.emit(ReadBatch{recovery_.read_id = out_.new_id(), deployment_->steps()});
    return false;
  }
  if (fit == nullptr) deployment_->begin(entry);
  ++recovery_.replayed;
  return true;
}

// The stages move through a checkpoint: off a node that is shutting down, or onto more nodes. They
// do so only as a step begins, since a layer may keep a cache from one `predict` to the next.
bool Driver::should_move() const {
  if (!call_ || !call_->operation || effect_of(*call_->operation) == Effect::none) return false;
  if (!can_recover() || !has_started_ || deployment_->has_gradients()) return false;
  if (out_.now < recovery_.next_move) return false;
  const Mesh& mesh = deployment_->job().mesh;
  for (const NodeId node : membership_.leaving()) {
    if (mesh.stage_on(node) >= 0) return true;
  }
  const size_t used = mesh.nodes().size();
  if (used == settings_.places.size()) return false;
  const auto workers = membership_.choose(false);
  return !workers.empty() && Mesh::over(workers, settings_.replicas).nodes().size() > used;
}

bool Driver::fail_with(const std::exception_ptr& error) {
  if (has_started_ && is_recovering()) {
    return fail_for_loss(fmt::format("{}{}the job cannot go on: {}", recovery_.cause,
                                     recovery_.cause.empty() ? "" : ", and ", error_text(error)));
  }
  fatal_ = error;
  stop_stages();
  return enter(State::failed);
}

bool Driver::fail_for_loss(const std::string& reason) {
  fatal_ = std::make_exception_ptr(
      NodeError(has_folder() ? fmt::format("{}; {}", reason, where_to_resume()) : reason));
  stop_stages();
  return enter(State::failed);
}

}  // namespace troupe::pipeline
