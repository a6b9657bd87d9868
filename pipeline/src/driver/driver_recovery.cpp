// The driver when nodes and links are lost: stopping the stages, and finding what is to blame.

#include "driver/driver.hpp"
#include "protocol/exit_reason.hpp"

namespace troupe::pipeline {

void Driver::on_node_lost(const NodeLost& lost) {
  membership_.lose(lost.node);
  stores_.lose(lost.node);
  if (!deployment_) return;
  deployment_->give_up_on(lost.node);
  if (deployment_->job().mesh.stage_on(lost.node) < 0) return;
  recovery_.lost_nodes.push_back(lost);
  stop_stages();
}

// One report is enough, since all the links are then probed.
void Driver::on_peer_lost(const PeerLost& lost) {
  if (!deployment_ || !deployment_->owns(lost.epoch) || state_ == State::stopping) return;
  if (lost.is_of_gpus && !deployment_->is_current(lost.epoch)) return;
  recovery_.lost_link = lost;
  stop_stages();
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
    stores_.release({worker.node});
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
  move_.is_wanted = false;
  recovery_.had_stages = deployment_->has_stages();
  deployment_->stop(can_recover() || has_folder());
  // A stage stops only after its present task. One that takes longer than this is left behind.
  recovery_.stop_deadline = out_.wake_in(std::max(60.0, 2 * settings_.patience));
  return enter(State::stopping);
}

// Blame waits until each node has either answered or been lost. A stage that has lost a dead peer
// says nothing about the links between the living.
std::vector<std::string> Driver::take_causes(const Mesh& mesh) {
  std::vector<std::string> causes;
  const std::vector<NodeLost> nodes = std::exchange(recovery_.lost_nodes, {});
  causes.reserve(nodes.size() + 2);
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
  const std::optional<Restoration::Loss> state = std::exchange(recovery_.lost_state, {});
  if (state) {
    causes.push_back(state->cause);
    membership_.note_cut(state->from, state->to);
  }
  if (can_recover() && (is_cut || (state && state->from != 0))) membership_.suspect_links();
  return causes;
}

bool Driver::when_stopping() {
  if (!writer_.is_idle()) return false;
  if (!deployment_->has_stopped() && out_.now < recovery_.stop_deadline) return false;
  const Mesh mesh = deployment_->job().mesh;
  deployment_.reset();
  move_.is_back_to_save = false;
  // A node that the user has named and that fails at once is a mistake to report, and not to hide.
  const bool is_mistake = !has_started_ && !mesh.is_local() && !recovery_.lost_state;
  std::vector<std::string> causes = take_causes(mesh);
  if (causes.empty()) return enter(State::stopped);

  recovery_.cause = causes.front();
  move_.is_under_way = false;
  out_.emit(InService{membership_.in_service()});
  if (!can_recover() || is_mistake) return fail_for_loss(recovery_.cause);
  for (std::string& cause : causes) announce(PipeEvent::Kind::loss, std::move(cause));
  // A node that is restarted at once is worth a short wait, which spares a slow step and a move.
  recovery_.nodes_before = mesh.nodes().size();
  recovery_.grace_end = out_.wake_in(
      std::max(std::min(step_seconds_ / 4, 0.4), std::min(step_seconds_ / 8, settings_.patience)));
  // Machines often fail together, a moment apart, which must not use up the attempts. So each
  // further recovery waits longer, and a remote node that is lost before it has a stage uses none.
  const double pause = 0.1 * ((1 << std::min(recovery_.count, 10)) - 1);
  recovery_.next_start = out_.wake_in(std::min(pause, settings_.patience));
  if (recovery_.had_stages || mesh.is_local()) ++recovery_.count;
  if (recovery_.count <= settings_.recovery.attempts) return enter(State::stopped);
  return fail_for_loss(fmt::format("{}; {} recoveries have not brought the job any further",
                                   recovery_.cause, settings_.recovery.attempts));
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
