#include "checkpoint/inbox.hpp"

#include <algorithm>
#include <chrono>
#include <set>

#include <caf/after.hpp>

namespace troupe::pipeline {

Inbox::Inbox(Exchange& exchange, std::vector<Cluster::Worker> workers)
    : exchange_(&exchange), workers_(std::move(workers)), self_(exchange.system()) {
  const auto self = caf::actor_cast<caf::actor>(self_);
  address_ = exchange.enroll(fmt::format("pipe/{:016x}/{}", exchange.id(), self.id()), self);
  for (const Cluster::Worker& worker : workers_) exchange.watch(worker.node, self);
}

// A stage stops only once its present job is done. One that takes longer than this is left to it.
std::vector<NodeLoss> Inbox::await_stop() {
  constexpr std::chrono::seconds longest_wait(60);
  std::set<size_t> running;
  for (size_t stage = 0; stage < workers_.size(); ++stage) running.insert(stage);
  const auto is_lost = [this](size_t stage) {
    return std::ranges::count(losses_, workers_[stage].node, &NodeLoss::node) > 0;
  };
  while (!std::ranges::all_of(running, is_lost)) {
    self_->receive([&](const Stopped& stopped) { running.erase(stopped.stage); },
                   [&](const NodeLost& lost) { lose(lost); },
                   caf::after(longest_wait) >> [&] { running.clear(); });
  }
  return losses_;
}

void Inbox::cancel() const { tell(address_, Failure{.cause = "it was called off", .fatal = true}); }

std::string Inbox::where(size_t stage) const {
  return fmt::format("stage {}, on {}", stage, workers_.at(stage).name);
}

void Inbox::raise(const Failure& failure) {
  if (!failure.fatal && failure.epoch != epoch_) return;
  const std::string text = fmt::format("{}: {}", where(failure.stage), failure.cause);
  if (failure.busy) throw NodeBusy(workers_[failure.stage].node, text);
  const auto error = std::make_exception_ptr(StageError(text));
  if (failure.fatal) fatal_ = error;
  std::rethrow_exception(error);
}

void Inbox::lose(const NodeLost& lost) {
  if (std::ranges::count(losses_, lost.node, &NodeLoss::node) > 0) return;
  const auto worker = std::ranges::find(workers_, lost.node, &Cluster::Worker::node);
  losses_.emplace_back(lost.node, where(worker - workers_.begin()), lost.cause);
  if (!fatal_) fatal_ = std::make_exception_ptr(losses_.back());
}

}  // namespace troupe::pipeline
