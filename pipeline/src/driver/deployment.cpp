// Starting and stopping the stages, moving their state in and out, and counting their answers.

#include "driver/deployment.hpp"

#include <numeric>

#include "troupe/tensor/lazy_rows.hpp"

namespace troupe::pipeline {
namespace {

Job job_on(Mesh mesh, Job job, Outbox& out, bool is_restored) {
  job.driver = out.self;
  job.epoch = out.new_id();
  job.mesh = std::move(mesh);
  for (TensorInfo& info : job.inventory) info.given |= is_restored;
  return job;
}

}  // namespace

Deployment::Deployment(Outbox& out, const PipeSpec& spec, Mesh mesh, bool is_whole_cluster,
                       int64_t steps, std::optional<LoadState> restore)
    : out_(&out),
      spec_(&spec),
      job_(job_on(std::move(mesh), spec.job, out, restore.has_value())),
      is_whole_cluster_(is_whole_cluster),
      survey_(out, job_.mesh, spec.devices, job_.threads, job_.epoch),
      steps_(steps),
      round_{.load = std::move(restore).value_or(LoadState{})},
      clocks_(job_.mesh.stages()) {}

void Deployment::receive(const Surveyed& reply) {
  if (phase_ == Phase::surveying && owns(reply.epoch)) survey_.receive(reply);
}

void Deployment::start() {
  const Mesh& mesh = job_.mesh;
  plan_ = spec_->plan(survey_.capacities(), mesh.replicas, is_whole_cluster_);
  job_.placement = plan_.placement;
  job_.balance = plan_.balance;
  for (int replica = 0; replica < mesh.replicas; ++replica) {
    for (int& stage : jobs_.emplace_back(job_).placement) stage = mesh.stage_at(replica, stage);
  }
  for (int stage = 0; stage < mesh.stages(); ++stage) {
    out_->send({mesh.workers[stage].node, host_name}, Start{jobs_[mesh.replica_of(stage)], stage});
    live_stages_.insert(stage);
  }
  round_.awaited = live_stages_.size();
  phase_ = Phase::starting;
}

void Deployment::stop() {
  phase_ = Phase::stopping;
  round_ = {};
  for (const int stage : live_stages_) {
    out_->send({job_.mesh.workers[stage].node, host_name}, Stop{out_->self, job_.epoch, stage});
  }
}

void Deployment::receive(const Stopped& reply) {
  if (phase_ == Phase::stopping && owns(reply.epoch)) live_stages_.erase(reply.stage);
}

void Deployment::give_up_on(NodeId node) {
  std::erase_if(live_stages_, [&](int stage) { return job_.mesh.workers[stage].node == node; });
}

void Deployment::begin(const Operation& operation) try {
  if (const auto* drop = std::get_if<DropForward>(&operation)) {
    const auto open = open_forwards_.extract(drop->ticket);
    if (open) tell_stages(Forget{open.mapped().front().pass});
    return;
  }
  phase_ = Phase::running;
  round_ = {effect_of(operation)};
  std::visit(Overloaded{[this](const RunBatch& batch) { run(batch); },
                        [this](const RunBackward& backward) { run(backward); },
                        [this](const TakeStep& step) {
                          if (!pending_.from_loss && !pending_.from_caller) {
                            throw Error(
                                "step: there are no gradients; call accumulate(), or "
                                "backward on forward()'s output");
                          }
                          measure(step.lr);
                        },
                        [this](const LoadState& load) {
                          round_.load = load;
                          load_next();
                        },
                        [this](const FetchTensor& fetch) {
                          const int layer = job_.inventory.at(fetch.tensor).owner.layer;
                          out_->send(job_.stage_address(job_.stage_of(layer)), Fetch{fetch.tensor});
                          round_.awaited = 1;
                        },
                        [this](const auto&) { ask_stages(Sync{}); }},
             operation);
} catch (...) {
  round_.outcome.error = std::current_exception();  // Each operation checks before it sends.
  finish();
}

void Deployment::tell_stages(const decltype(SendMessage::message)& message) {
  for (const int stage : live_stages_) out_->send(job_.stage_address(stage), message);
}

void Deployment::ask_stages(const decltype(SendMessage::message)& message) {
  tell_stages(message);
  round_.awaited += live_stages_.size();
}

void Deployment::receive(const Done& reply) {
  if (!is_awaited(reply.epoch)) return;
  round_.outcome.memory.resize(job_.mesh.stages());
  round_.outcome.memory.at(reply.stage) = reply.memory;
  count_answer();
}

void Deployment::receive(const Fetched& reply) {
  if (!is_awaited(reply.epoch)) return;
  round_.outcome.tensors = {reply.value};
  count_answer();
}

void Deployment::count_answer() {
  if (--round_.awaited > 0) return;
  if (phase_ == Phase::starting) ask_time();
  if (phase_ == Phase::starting || phase_ == Phase::loading) {
    round_.unconfirmed_bytes = 0;
    load_next();
    return;
  }
  if (phase_ == Phase::running) add_losses();
  if (phase_ == Phase::running && round_.effect == Effect::step) {
    phase_ = Phase::deciding;
  } else {
    finish();
  }
}

void Deployment::finish() {
  for (const Tensors& gradients : round_.input_gradients) {
    std::ranges::copy(gradients, std::back_inserter(round_.outcome.tensors));
  }
  outcome_ = std::exchange(round_, {}).outcome;
  phase_ = Phase::idle;
}

// The stages confirm now and then, so that the driver never holds much of the model.
void Deployment::load_next() {
  constexpr int64_t most_in_flight = 16 << 20;
  const LoadState& load = round_.load;
  const bool is_done = round_.loaded == load.items.size();
  phase_ = Phase::loading;
  if (round_.unconfirmed_bytes > (is_done ? 0 : most_in_flight)) {
    ask_stages(Sync{});
  } else if (is_done) {
    finish();
  } else if (const uint64_t id = round_.read_id = out_->new_id();
             round_.loaded >= load.from_checkpoint) {
    out_->emit(ReadWeight{id, load.weights, load.items[round_.loaded].name, round_.loaded_rows});
  } else {
    out_->emit(ReadItem{id, round_.loaded});
  }
}

void Deployment::receive(const ReadDone& read) {
  if (read.id != round_.read_id) return;
  if (read.error) {
    round_.outcome.error = read.error;
    finish();
    return;
  }
  const StateItem& item = round_.load.items[round_.loaded];
  Assign assign{spec_->positions.at(item.name), read.tensor, item.slot};
  assign.first_row = round_.loaded_rows;
  if (round_.loaded < round_.load.from_checkpoint) assign.updates = item.updates;
  for (const Job& job : jobs_) {
    for (const int stage : job.stages_of(job.inventory[assign.tensor])) {
      out_->send(job.stage_address(stage), assign);
    }
  }
  round_.unconfirmed_bytes += read.tensor.bytes();
  round_.loaded_rows += row_count(read.tensor.shape());
  if (round_.loaded_rows >= row_count(item.shape)) {
    ++round_.loaded;
    round_.loaded_rows = 0;
  }
  load_next();
}

bool Deployment::reset_after(const Failure& failure) {
  if (phase_ == Phase::stopping || failure.epoch < (failure.fatal ? job_.epoch : epoch_))
    return true;
  if (failure.fatal || (phase_ != Phase::running && phase_ != Phase::loading)) return false;
  const bool is_training = round_.effect == Effect::gradients || round_.effect == Effect::step;
  if (is_training) pending_ = {};
  open_forwards_.clear();
  round_ = {};
  round_.outcome.error = std::make_exception_ptr(
      StageError("{}: {}", job_.mesh.describe(failure.stage), failure.cause));
  phase_ = Phase::resetting;
  ask_stages(Reset{epoch_ = out_->new_id(), is_training});
  return true;
}

void Deployment::ask_time() {
  if (out_->now < clocks_due_) return;
  clocks_due_ = out_->now + 1;
  for (const int stage : live_stages_) {
    if (job_.mesh.workers[stage].is_local) continue;
    out_->send(job_.stage_address(stage), AskTime{out_->now});
  }
}

// A stage reads its clock at some moment of a round trip, so the error is at most half of that.
// Clocks drift, so an old measurement gives way in time to a less exact one.
void Deployment::receive(const Time& reply) {
  constexpr double drift = 1e-4;
  if (!owns(reply.epoch)) return;
  ClockOffset& clock = clocks_.at(reply.stage);
  const double error = (out_->now - reply.asked) / 2;
  if (error > clock.error + drift * (out_->now - clock.measured)) return;
  clock = {reply.seconds - std::midpoint(reply.asked, out_->now), error, out_->now};
}

}  // namespace troupe::pipeline
