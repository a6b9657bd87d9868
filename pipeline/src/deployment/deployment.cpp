// Starting and stopping the stages, moving their state in and out, and counting their answers.

#include "deployment/deployment.hpp"

#include <numeric>

namespace troupe::pipeline {
namespace {

Job job_on(Mesh mesh, Job job, Outbox& out, uint64_t run) {
  job.driver = out.self;
  job.epoch = out.new_id();
  job.run = run;
  job.mesh = std::move(mesh);
  return job;
}

}  // namespace

Deployment::Deployment(Outbox& out, const PipeSpec& spec, const DriverSettings& settings,
                       Measurements& measurements, Mesh mesh)
    : out_(&out),
      spec_(&spec),
      settings_(&settings),
      measurements_(&measurements),
      job_(job_on(std::move(mesh), spec.job, out, settings.run)),
      survey_(out, job_.mesh, measurements, spec.devices, job_.threads, job_.epoch),
      clocks_(job_.mesh.stages()) {}

void Deployment::receive(const Surveyed& reply) {
  if (phase_ == Phase::surveying && owns(reply.epoch)) survey_.receive(reply);
}

void Deployment::start(RestorePoint point) {
  const Mesh& mesh = job_.mesh;
  version_ = point.version;
  version_.start = settings_->start;
  restore_point_ = std::move(point);
  for (size_t i = 0; TensorInfo & info : job_.inventory) {
    info.given = version_.origins[i++] != Version::from_seed;
  }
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

std::optional<Restoration::Loss> Deployment::lost_state() const {
  return restoration_ ? restoration_->loss() : std::nullopt;
}

void Deployment::stop(bool keeps_state) {
  restoration_.reset();
  phase_ = Phase::stopping;
  session_ = {};
  round_ = {};
  for (const int stage : live_stages_) {
    out_->send({job_.mesh.workers[stage].node, host_name},
               Stop{out_->self, job_.epoch, stage, keeps_state});
  }
}

void Deployment::receive(const Stopped& reply) {
  if (phase_ == Phase::stopping && owns(reply.epoch)) live_stages_.erase(reply.stage);
}

void Deployment::give_up_on(NodeId node) {
  std::erase_if(live_stages_, [&](int stage) { return job_.mesh.workers[stage].node == node; });
  restore_point_.nodes.remove(node);
  if (!restoration_ || job_.mesh.stage_on(node) >= 0) return;
  restoration_->give_up_on(node);
  end_loading();
}

void Deployment::begin(const Operation& operation) try {
  if (const auto* drop = std::get_if<DropForward>(&operation)) {
    const auto open = open_forwards_.extract(drop->ticket);
    if (open) tell_stages(Forget{open.mapped().front().pass});
    return;
  }
  phase_ = Phase::running;
  round_ = {effect_of(operation)};
  if (const auto failure = std::exchange(unreported_, {})) {
    reset_after(*failure);
    return;
  }
  if (!holds<RunCached, AwaitStages, FetchTensor>(operation)) session_ = {};
  std::visit(Overloaded{[this](const RunBatch& batch) { run(batch); },
                        [this](const RunCached& cached) { run(cached); },
                        [this](const RunBackward& backward) { run(backward); },
                        [this](const TakeStep& step) {
                          if (!pending_.from_loss && !pending_.from_caller) {
                            throw Error(
                                "step: there are no gradients; call accumulate(), or "
                                "backward on forward()'s output");
                          }
                          measure(step.lr);
                        },
                        [this](const LoadState& weights) { load(weights); },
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
  if (reply.epoch == epoch_ && (restoration_ || round_.upload)) {
    restoration_ ? restoration_->receive(reply) : round_.upload->receive(reply);
    end_loading();
    return;
  }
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
  if (phase_ == Phase::starting) {
    ask_time();
    phase_ = Phase::restoring;
    restoration_.emplace(*out_, job_, *settings_, std::exchange(restore_point_, {}));
    end_loading();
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

void Deployment::load(const LoadState& load) {
  std::vector<Upload::Item> items;
  items.reserve(load.items.size());
  for (const StateItem& item : load.items) {
    const int tensor = spec_->positions.at(item.name);
    items.push_back({item, tensor, holders_in(job_, tensor)});
  }
  phase_ = Phase::loading;
  round_.upload.emplace(*out_, job_, std::move(items), load.weights);
  end_loading();
}

void Deployment::receive(const ReadDone& read) {
  if (restoration_) restoration_->receive(read);
  if (round_.upload) round_.upload->receive(read);
  end_loading();
}

void Deployment::receive(const Filled& reply) {
  if (restoration_ && reply.epoch == epoch_) restoration_->receive(reply);
  end_loading();
}

void Deployment::receive(const StateSent& reply) {
  if (restoration_) restoration_->receive(reply);
  if (backups_ && phase_ != Phase::stopping) backups_->receive(reply);
  end_loading();
}

/// Finishes a load or the restoration, if it is done.
void Deployment::end_loading() {
  if (round_.upload && round_.upload->is_done()) {
    round_.outcome.error = round_.upload->error();
    finish();
  }
  if (!restoration_ || !restoration_->is_done()) return;
  round_.outcome.error = restoration_->error();
  if (!round_.outcome.error) {
    tell_stages(Label{version_});
    sources_ = restoration_->summary();
    backups_.emplace(*out_, job_, *settings_, survey_, plan_, version_);
    backups_->begin_from(version_, restoration_->nodes());
    watch_speeds();
  }
  restoration_.reset();
  finish();
}

// A version with gradients behind it cannot be replayed from, so it is not worth a backup.
void Deployment::label(const LoadState& load) {
  version_.id = out_->new_version_id();
  for (const StateItem& item : load.items) {
    version_.origins[spec_->positions.at(item.name)] = version_.id;
  }
  tell_stages(Label{version_});
  if (!has_gradients()) backups_->after_change(version_);
}

void Deployment::report(JobProgress progress) {
  if (job_.mesh.is_local() || out_->now < report_due_) return;
  report_due_ = out_->now + 1;
  progress.step = steps();
  progress.limit = std::exchange(bottleneck_, {}).describe();
  tell_stages(Progress{std::move(progress)});
}

bool Deployment::reset_after(const Failure& failure) {
  if (phase_ == Phase::stopping || failure.epoch < (failure.fatal ? job_.epoch : epoch_))
    return true;
  if (!failure.fatal && phase_ == Phase::idle && has_had_session_) {
    if (!unreported_) unreported_ = failure;
    return true;
  }
  if (failure.fatal || (phase_ != Phase::running && phase_ != Phase::loading)) return false;
  const bool is_training = round_.effect == Effect::gradients || round_.effect == Effect::step;
  if (is_training) pending_ = {};
  open_forwards_.clear();
  session_ = {};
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
