// Running batches through the stages, and ending steps.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "deployment/deployment.hpp"
#include "profile/profiler.hpp"
#include "schedules/builder.hpp"

namespace troupe::pipeline {

// Each replica takes a run of the microbatches, under the random keys that one pipeline would give
// them. A replica that would get no microbatch is left out.
std::vector<Deployment::Share> Deployment::deal(Pass pass, int microbatches) {
  const int replicas = job_.mesh.replicas;
  pass.epoch = epoch_;
  pass.id = ++passes_;
  pass.step = steps();
  pass.earlier_microbatches = pass.training ? pending_.microbatches : 0;
  std::vector<Share> shares;
  for (int first = 0; first < microbatches; first += pass.microbatches, ++pass.replica) {
    pass.microbatches = microbatches / replicas + (pass.replica < microbatches % replicas ? 1 : 0);
    shares.push_back({pass, first});
    pass.earlier_microbatches += pass.microbatches;
  }
  return shares;
}

void Deployment::run(const RunBatch& batch) {
  const Pass& kind = batch.kind;
  const bool has_backward = kind.with_loss && kind.for_backward;
  if (has_backward && pending_.from_caller) {
    throw Error("accumulate: this step has gradients from forward(); call step() first");
  }
  const Microbatches inputs = spec_->split(batch.input);
  // A loss that needs no target gets the empty batch, and one that needs no rows gets it whole.
  const Microbatches targets = std::ranges::any_of(batch.target, &Value::is_split)
                                   ? spec_->split(batch.target)
                                   : Microbatches(inputs.size(), batch.target);
  if (targets.size() != inputs.size()) {
    throw ShapeError("the input splits into {} microbatches, but the target into {}", inputs.size(),
                     targets.size());
  }
  round_.shares = deal(kind, static_cast<int>(inputs.size()));
  for (const Share& share : round_.shares) {  // First, since a user's schedule may be refused.
    if (has_backward) training_schedule(share.pass.microbatches);
  }

  const Wiring& wiring = spec_->wiring;
  for (const auto& [pass, first] : round_.shares) {
    const Job& job = jobs_[pass.replica];
    const int count = pass.microbatches;
    send_schedule(pass, has_backward
                            ? training_schedule(count)
                            : schedules::forward_only(plan_.placement, job.mesh.depth(), count));
    for (int i = 0; i < count; ++i) {
      out_->send(job.address_of(0), Activations{pass, i, Wiring::into(0), inputs[first + i]});
      if (!pass.with_loss) continue;
      out_->send(job.address_of(wiring.loss_layer()),
                 Activations{pass, i, wiring.target(), targets[first + i]});
    }
    if (pass.training) pending_.microbatches += count;
  }
  if (batch.ticket != 0) open_forwards_[batch.ticket] = round_.shares;
  round_.outcome.outputs.resize(round_.awaited = inputs.size());

  // The losses come before the backward pass ends, and a GPU reports a fault only when it is asked.
  if (kind.ends_step) {
    measure(batch.lr);
  } else if (has_backward || job_.mesh.uses_gpus()) {
    ask_stages(Sync{});
  }
}

void Deployment::run(const RunCached& cached) {
  if (cached.session == 0) {
    session_ = {out_->new_id()};
    has_had_session_ = true;
  } else if (cached.session != session_.id) {
    finish();
    return;
  }
  if (cached.inputs.empty() && session_.outputs.empty()) {
    throw InputError("predict_cached: there is no input, and no pass is under way");
  }
  for (const Batch& input : cached.inputs) {
    const Pass pass = deal({.session = session_.id}, 1).front().pass;
    send_schedule(pass, schedules::forward_only(plan_.placement, job_.mesh.depth(), 1));
    out_->send(jobs_.front().address_of(0), Activations{pass, 0, Wiring::into(0), input});
    session_.outputs[pass.id] = std::nullopt;
  }
  session_.is_awaited = true;
  finish_cached();
}

/// Ends a `RunCached`, if the oldest pass has come back.
void Deployment::finish_cached() {
  if (!session_.is_awaited) return;
  const auto oldest = session_.outputs.begin();
  std::optional<Batch>& output = oldest->second;
  if (!output) return;
  round_.outcome.outputs = {*std::move(output)};
  round_.outcome.session = session_.id;
  session_.outputs.erase(oldest);
  session_.is_awaited = false;
  finish();
}

void Deployment::run(const RunBackward& backward) {
  const auto open = open_forwards_.find(backward.ticket);
  if (open == open_forwards_.end() || open->second.front().pass.step != steps()) {
    throw Error("backward: the pipe has taken a step or failed since this forward pass");
  }
  if (pending_.from_loss) {
    throw Error("backward: this step has gradients from accumulate(); call step() first");
  }
  round_.shares = std::move(open_forwards_.extract(open).mapped());
  const int last = spec_->wiring.loss_layer() - 1;
  for (const auto& [pass, first] : round_.shares) {
    send_schedule(pass,
                  schedules::backward_only(plan_.placement, job_.mesh.depth(), pass.microbatches));
    for (int i = 0; i < pass.microbatches; ++i) {
      out_->send(jobs_[pass.replica].address_of(last),
                 Gradients{pass, i, Wiring::into(last + 1), backward.gradients[first + i]});
    }
  }
  round_.input_gradients.resize(round_.awaited = backward.gradients.size());
  if (job_.mesh.uses_gpus()) ask_stages(Sync{});
  pending_.from_caller = true;
}

void Deployment::send_schedule(const Pass& pass, const Schedule& schedule) {
  const Job& job = jobs_[pass.replica];
  const std::vector<Transfer> transfers = pass_transfers(job, spec_->wiring, pass, schedule);
  for (int position = 0; const auto& actions : schedule.actions) {
    const int stage = job.mesh.stage_at(pass.replica, position++);
    out_->send(job.stage_address(stage), Run{pass, actions, transfers_of(stage, transfers)});
  }
}

const Schedule& Deployment::training_schedule(int microbatches) {
  if (!schedules_.contains(microbatches)) {
    Schedule schedule = plan_.schedule(job_.mesh.depth(), microbatches);
    validate(schedule, job_.mesh.depth(), microbatches);
    if (schedule.placement != plan_.placement) {
      throw InputError("the schedule moves its partitions when there are {} microbatches",
                       microbatches);
    }
    schedules_[microbatches] = std::move(schedule);
  }
  return schedules_[microbatches];
}

void Deployment::receive(const Activations& reply) {
  if (reply.pass.session != 0) {
    if (reply.pass.session != session_.id) return;
    session_.outputs.at(reply.pass.id) = detached(reply.batch, false);
    finish_cached();
    return;
  }
  if (!is_awaited(reply.pass.epoch)) return;
  const int microbatch = round_.shares.at(reply.pass.replica).first + reply.microbatch;
  round_.outcome.outputs.at(microbatch) = detached(reply.batch, false);
  count_answer();
}

void Deployment::receive(const Gradients& reply) {
  if (!is_awaited(reply.pass.epoch)) return;
  const int microbatch = round_.shares.at(reply.pass.replica).first + reply.microbatch;
  round_.input_gradients.at(microbatch) = reply.tensors;
  count_answer();
}

void Deployment::add_losses() {
  if (round_.shares.empty()) return;
  if (const Pass& pass = round_.shares.front().pass; !pass.with_loss || !pass.training) return;
  LossSum own;
  for (const Batch& loss : round_.outcome.outputs) {
    own.add(loss);
    pending_.loss_sum.add(loss);
  }
  pending_.from_loss = true;
  static_cast<Score&>(round_.outcome.step) = own.score();
}

void Deployment::measure(std::optional<double> lr) {
  round_.lr = lr;
  round_.squared_norms.resize(job_.inventory.size());
  round_.outcome.step.stages.resize(job_.mesh.stages());
  ask_stages(Measure{});
}

void Deployment::receive(Measured reply) {
  if (!is_awaited(reply.epoch)) return;
  for (const auto& [tensor, value] : reply.norms) round_.squared_norms.at(tensor) = value;
  StageProfile& profile = round_.outcome.step.stages.at(reply.stage) = std::move(reply.profile);
  profile.node = job_.mesh.workers[reply.stage].name;
  std::erase_if(profile.links, [this](const LinkTraffic& link) {
    return link.node != out_->self.node && job_.mesh.stage_on(link.node) < 0;
  });
  for (LinkTraffic& link : profile.links) {
    const int peer = job_.mesh.stage_on(link.node);
    link.peer = link.node == out_->self.node ? StageProfile::driver : job_.mesh.workers[peer].name;
  }
  const double offset = clocks_[reply.stage].seconds;
  profile.begin -= offset;
  profile.end -= offset;
  for (Activity& activity : profile.activities) {
    activity.begin -= activity.is_transfer() ? clocks_.at(activity.from_stage).seconds : offset;
    activity.end -= offset;
  }
  count_answer();
}

void Deployment::commit() {
  if (job_.mesh.uses_gpus()) {
    remove_waits_from_transfers(round_.outcome.step.stages,
                                std::bind_front(&Mesh::links_gpus, &job_.mesh));
  }
  const Pending pending = std::exchange(pending_, {});
  const double scale = pending.from_loss ? 1 / pending.loss_sum.count() : 1;
  const double own_lr = job_.groups.back().optimizer.lr;
  const std::vector<double>& squares = round_.squared_norms;
  StepResult& result = round_.outcome.step;
  if (pending.from_loss) static_cast<Score&>(result) = pending.loss_sum.score();
  result.step = steps() + 1;
  result.lr = round_.lr.value_or(own_lr);
  result.grad_norm = scale * std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
  result.applied = std::isfinite(result.loss) && std::isfinite(result.grad_norm);

  Commit message{result.applied, scale * optim::clip_factor(result.grad_norm, spec_->clip)};
  for (const ParameterGroup& group : job_.groups) {
    message.rates.push_back(group.optimizer.lr * (own_lr == 0 ? 1 : result.lr / own_lr));
  }
  message.rates.back() = result.lr;
  message.from = version_.id;
  version_.take_step(message.to = out_->new_version_id(), job_.inventory);
  ask_time();
  tell_stages(message);
  backups_->after_change(version_);
  if (speeds_) speeds_->add(result.stages);
  if (!job_.mesh.is_local()) bottleneck_.add(result.stages);
  finish();
}

}  // namespace troupe::pipeline
