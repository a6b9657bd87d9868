// The driver when nodes join, leave or slow down. The stages stop, and start again on other nodes
// or with other cuts. Their state stays in memory, so no step is repeated.

#include "driver/driver.hpp"

namespace troupe::pipeline {

void Driver::on_listed(const NodesListed& listed) {
  if (!listed.problem.empty()) {
    announce(PipeEvent::Kind::warning, listed.problem + "; the nodes stay as they are");
    return;
  }
  membership_.list(listed.places);
  if (!leaving_workers().empty()) move_.save_at = out_.wake_in(1);
}

void Driver::on_leaving(NodeId node) {
  const std::optional<Cluster::Worker> worker = membership_.mark_leaving(node);
  if (!worker) return;
  announce(PipeEvent::Kind::warning, worker->name + " is shutting down");
  move_.save_at = out_.wake_in(1);
}

std::vector<Cluster::Worker> Driver::leaving_workers() const {
  std::vector<Cluster::Worker> workers;
  for (const NodeId node : deployment_ ? membership_.leaving() : std::set<NodeId>()) {
    const Mesh& mesh = deployment_->job().mesh;
    if (const int stage = mesh.stage_on(node); stage >= 0) workers.push_back(mesh.workers[stage]);
  }
  return workers;
}

// A layer may keep a cache from one `predict` to the next. So the stages move only as a step
// begins, or at a `predict_cached`, whose caller is told that the caches are gone. A leaving node
// may be killed before that, so if neither comes soon its state is saved.
void Driver::consider_moving() {
  if (move_.is_wanted || !has_started_ || out_.now < move_.not_before) return;
  const bool may_move =
      call_ && call_->operation && !deployment_->has_gradients() &&
      (effect_of(*call_->operation) != Effect::none || holds<RunCached>(*call_->operation));
  if (!may_move || !can_recover()) {
    if (move_.save_at == 0 || out_.now < move_.save_at) return;
    move_.save_at = 0;
    checkpoints_.must_begin |= has_folder() && !leaving_workers().empty();
    return;
  }
  if (membership_.awaits_newcomers()) return;
  const std::optional<std::string> reason = reason_to_move();
  if (!reason) return;
  announce(PipeEvent::Kind::move, "moving the layers: " + *reason);
  move_.is_wanted = true;
  move_.is_optional = leaving_workers().empty();
  if (move_.is_back_to_save || membership_.choose(true).empty() || deployment_->is_crowded()) {
    if (!is_safe()) saved_changes_.reset();
    checkpoints_.must_finish = true;
  }
}

std::optional<std::string> Driver::reason_to_move() {
  if (const auto leaving = leaving_workers(); !leaving.empty()) {
    return leaving.size() == 1 ? leaving.front().name + " is leaving"
                               : fmt::format("{} nodes are leaving", leaving.size());
  }
  const size_t used = deployment_->job().mesh.nodes().size();
  const auto workers =
      used < membership_.listed() ? membership_.choose(false) : Membership::Workers();
  if (workers.size() > used) {
    const size_t usable = Mesh::over(workers, settings_.replicas, most_depth()).nodes().size();
    if (usable > used) return fmt::format("{} nodes can share them now", usable);
  }
  return out_.now < move_.rebalance_not_before ? std::nullopt : deployment_->take_imbalance();
}

}  // namespace troupe::pipeline
