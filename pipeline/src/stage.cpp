#include "stage.hpp"

#include <set>

namespace troupe::pipeline {

Stage::Stage(Exchange& exchange, Job job, int index)
    : exchange_(&exchange),
      job_(std::move(job)),
      index_(index),
      compute_(exchange.node().new_stream(job_.threads)),
      copy_(exchange.node().new_stream(1)) {}

// The node may now be idle for long, so it does not hold on to the job's memory.
Stage::~Stage() {
  contents_ = {};
  release_cached_memory();
}

Wiring Stage::build() {
  const Model model = job_.model.make();
  const Wiring wiring(model);
  link(wiring);

  std::map<int, const BuiltLayer*> layers;
  for (int i = 0; i < std::ssize(job_.placement); ++i) {
    if (job_.placement[i] != index_) continue;
    const Partition& partition = contents_.partitions.try_emplace(i, job_, model, i).first->second;
    for (const BuiltLayer& layer : partition.layers()) layers[layer.index()] = &layer;
  }
  contents_.weights.emplace(job_, model, index_, layers);
  return wiring;
}

// Of two stages, the earlier one dials, and also watches the link on behalf of both.
void Stage::link(const Wiring& wiring) const {
  std::set<int> peers;
  const auto join = [&](const std::vector<int>& stages) {
    if (std::ranges::count(stages, index_) > 0) peers.insert(stages.begin(), stages.end());
  };
  for (const auto& [id, wire] : wiring.wires(true))
    join({job_.stage_of(wire.from), job_.stage_of(wire.to)});
  for (const TensorInfo& info : job_.inventory) join(job_.stages_of(info));

  for (auto peer = peers.upper_bound(index_); peer != peers.end(); ++peer) {
    const Cluster::Worker& worker = job_.workers[*peer];
    if (worker.node == exchange_->id()) continue;
    if (exchange_->node().connect(worker.address) != worker.node) {
      throw NodeError(
          "from here, {} is another node than it is from the driver; give addresses "
          "that mean the same on every machine",
          worker.address);
    }
    exchange_->watch(worker.node, exchange_->find(job_.stage_address(index_).name));
  }
}

Stream::Job Stage::task(uint64_t epoch, std::function<std::string()> what,
                        std::function<void(Contents&)> work, bool fatal) {
  return [=, self = shared_from_this(), what = std::move(what), work = std::move(work)] {
    if (epoch < self->oldest_epoch_) return;
    try {
      work(self->contents_);
    } catch (...) {
      self->advance((fatal ? lasting : epoch) + 1);
      self->reply(
          Failure{epoch, self->index_, fmt::format("{}: {}", what(), current_error()), fatal});
    }
  };
}

void Stage::advance(uint64_t epoch) {
  uint64_t oldest = oldest_epoch_;
  while (oldest < epoch && !oldest_epoch_.compare_exchange_weak(oldest, epoch)) {
  }
}

void Stage::fail() {
  cancel();
  reply(Failure{.stage = index_, .cause = current_error(), .fatal = true});
}

StageMember::StageMember(caf::actor_config& config, std::shared_ptr<Stage> stage)
    : event_based_actor(config), stage_(std::move(stage)) {
  set_exception_handler([this](std::exception_ptr& error) -> caf::error {
    try {
      std::rethrow_exception(error);
    } catch (...) {
      stage_->fail();
    }
    return caf::exit_reason::unhandled_exception;
  });
}

void StageMember::on_exit() { std::exchange(stage_, nullptr)->cancel(); }

}  // namespace troupe::pipeline
