// Running batches through the stages, and ending steps.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "driver/deployment.hpp"
#include "schedules/builder.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe::pipeline {
namespace {

/// The stages' graphs begin afresh, so the driver's history stays here.
Batch for_sending(const Batch& batch, bool differentiable) {
  Tensors tensors = batch.unpack();
  for (Tensor& x : tensors) x = x.detach().requires_grad_(differentiable && x.requires_grad());
  return batch.repack(tensors);
}

}  // namespace

Microbatches split(const Batch& batch, int microbatches) {
  check({}, batch);
  return scatter(batch, microbatches);
}

Microbatches Deployment::split(const Batch& batch) const {
  return pipeline::split(batch, spec_->wishes.microbatches);
}

// Each replica takes a run of the microbatches, under the random keys that one pipeline would give
// them. One that would get none is left out.
std::vector<Deployment::Share> Deployment::deal(Pass pass, int microbatches) {
  const int replicas = coordinator_.replicas();
  pass.epoch = coordinator_.epoch();
  pass.id = ++passes_;
  pass.step = steps_;
  pass.earlier_microbatches = pass.training ? pending_.microbatches : 0;
  std::vector<Share> shares;
  for (int first = 0; first < microbatches; first += pass.microbatches, ++pass.replica) {
    pass.microbatches = microbatches / replicas + (pass.replica < microbatches % replicas ? 1 : 0);
    shares.push_back({pass, first});
    pass.earlier_microbatches += pass.microbatches;
  }
  return shares;
}

Microbatches Deployment::run(const std::vector<Share>& shares, const Microbatches& inputs,
                             const Batch* target) {
  const Wiring& wiring = spec_->wiring;
  Microbatches targets;
  if (target != nullptr) {
    // A loss that needs no target gets the empty batch, and one that needs no rows gets it whole.
    const bool has_rows = std::ranges::any_of(*target, &Value::is_split);
    targets = has_rows ? split(*target) : Microbatches(inputs.size(), *target);
    if (targets.size() != inputs.size()) {
      throw ShapeError("the input splits into {} microbatches, but the target into {}",
                       inputs.size(), targets.size());
    }
  }
  const Pass& kind = shares.front().pass;
  const bool is_whole = kind.with_loss && kind.for_backward;
  std::vector<Schedule> lists;  // All before any is sent, since a user's schedule may be refused.
  lists.reserve(shares.size());
  for (const auto& [pass, first] : shares) {
    lists.push_back(
        is_whole ? training_schedule(pass.microbatches)
                 : schedules::forward_only(plan_.placement, job().depth(), pass.microbatches));
  }

  current_stream()->synchronize();
  for (const auto& [pass, first] : shares) {
    const Job& job = coordinator_.job(pass.replica);
    send_schedule(pass, lists[pass.replica]);
    for (int i = 0; i < pass.microbatches; ++i) {
      coordinator_.tell(
          job.address_of(0),
          Activations{pass, i, Wiring::into(0), for_sending(inputs[first + i], !pass.with_loss)});
      if (!pass.with_loss) continue;
      coordinator_.tell(
          job.address_of(wiring.loss_layer()),
          Activations{pass, i, wiring.target(), for_sending(targets[first + i], false)});
    }
    if (pass.training) pending_.microbatches += pass.microbatches;
  }

  Microbatches outputs(inputs.size());
  for (Activations& result : coordinator_.await<Activations>(inputs.size())) {
    outputs.at(shares.at(result.pass.replica).first + result.microbatch) =
        for_sending(result.batch, false);
  }
  if (!is_whole) raise_late_faults();  // Or else the step does.
  return outputs;
}

void Deployment::raise_late_faults() {
  if (job().devices.front().is_cuda()) coordinator_.sync();
}

void Deployment::send_schedule(const Pass& pass, const Schedule& schedule) {
  const Job& job = coordinator_.job(pass.replica);
  const std::vector<Transfer> transfers = pass_transfers(job, spec_->wiring, pass, schedule);
  for (int stage = pass.replica * job.depth(); const auto& actions : schedule.actions) {
    coordinator_.tell(job.stage_address(stage), Run{pass, actions, transfers_of(stage, transfers)});
    ++stage;
  }
}

const Schedule& Deployment::training_schedule(int microbatches) {
  if (!schedules_.contains(microbatches)) {
    Schedule schedule = plan_.schedule(job().depth(), microbatches);
    validate(schedule, job().depth(), microbatches);
    if (schedule.placement != plan_.placement) {
      throw InputError("the schedule moves its partitions when there are {} microbatches",
                       microbatches);
    }
    schedules_[microbatches] = std::move(schedule);
  }
  return schedules_[microbatches];
}

Score Deployment::add_gradients(const Batch& input, const Batch& target, bool ends_step) {
  if (pending_.from_caller) {
    throw Error("accumulate: this step has gradients from forward(); call step() first");
  }
  return recovering(true, [&] {
    const Microbatches inputs = split(input);
    const Pass pass{
        .training = true, .with_loss = true, .for_backward = true, .ends_step = ends_step};
    LossSum own;
    for (const Batch& loss : run(deal(pass, static_cast<int>(inputs.size())), inputs, &target)) {
      own.add(loss);
      pending_.loss_sum.add(loss);
    }
    pending_.from_loss = true;
    if (!ends_step) coordinator_.sync();
    return own.score();
  });
}

Score Deployment::accumulate(const Batch& input, const Batch& target) {
  return add_gradients(input, target, false);
}

StepResult Deployment::train_step(const Batch& input, const Batch& target,
                                  std::optional<double> lr) {
  add_gradients(input, target, true);
  return step(lr);
}

Microbatches Deployment::forward(const Microbatches& inputs, std::optional<uint64_t> ticket) {
  const std::vector<Share> shares =
      deal({.training = true, .for_backward = ticket.has_value()}, static_cast<int>(inputs.size()));
  Microbatches outputs = recovering(true, [&] { return run(shares, inputs, nullptr); });
  if (ticket) open_[*ticket] = shares;
  return outputs;
}

Tensors Deployment::backward(uint64_t ticket, const std::vector<Tensors>& gradients) {
  const auto open = open_.find(ticket);
  if (open == open_.end() || open->second.front().pass.step != steps_) {
    throw Error("backward: the pipe has taken a step or failed since this forward pass");
  }
  if (pending_.from_loss) {
    throw Error("backward: this step has gradients from accumulate(); call step() first");
  }
  const std::vector<Share> shares = std::move(open_.extract(open).mapped());
  return recovering(true, [&] {
    const int last = spec_->wiring.loss_layer() - 1;
    current_stream()->synchronize();
    for (const auto& [pass, first] : shares) {
      send_schedule(pass,
                    schedules::backward_only(plan_.placement, job().depth(), pass.microbatches));
      for (int i = 0; i < pass.microbatches; ++i) {
        coordinator_.tell(coordinator_.job(pass.replica).address_of(last),
                          Gradients{pass, i, Wiring::into(last + 1), gradients[first + i]});
      }
    }
    // These come only once every stage has done its part.
    std::vector<Gradients> replies = coordinator_.await<Gradients>(gradients.size());
    std::ranges::sort(replies, {}, [](const Gradients& reply) {
      return std::pair(reply.pass.replica, reply.microbatch);
    });
    Tensors returned;
    for (const Gradients& reply : replies) {
      std::ranges::copy(reply.tensors, std::back_inserter(returned));
    }
    raise_late_faults();
    pending_.from_caller = true;
    return returned;
  });
}

void Deployment::forget(uint64_t ticket) {
  if (const auto open = open_.extract(ticket)) {
    coordinator_.tell_stages(Forget{open.mapped().front().pass});
  }
}

StepResult Deployment::step(std::optional<double> lr) {
  if (!pending_.from_loss && !pending_.from_caller) {
    throw Error(
        "step: there are no gradients; call accumulate(), or backward on forward()'s output");
  }
  std::vector<double> squares(job().inventory.size());
  std::vector<StageProfile> profiles(coordinator_.stages());
  recovering(true, [&] {
    coordinator_.tell_stages(Measure{});
    for (Measured& report : coordinator_.await<Measured>(coordinator_.stages())) {
      for (const auto& [tensor, value] : report.norms) squares.at(tensor) = value;
      profiles.at(report.stage) = std::move(report.profile);
      profiles[report.stage].node = job().workers[report.stage].name;
    }
    clock_.translate(coordinator_, profiles);
  });

  const Pending pending = std::exchange(pending_, {});
  const double scale = pending.from_loss ? 1 / pending.loss_sum.count() : 1;
  const std::vector<ParameterGroup>& groups = job().groups;
  const double own_lr = groups.back().optimizer.lr;
  StepResult result{pending.from_loss ? pending.loss_sum.score() : Score{}};
  result.stages = std::move(profiles);
  result.step = ++steps_;
  result.lr = lr.value_or(own_lr);
  result.grad_norm = scale * std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
  result.applied = std::isfinite(result.loss) && std::isfinite(result.grad_norm);

  Commit commit{result.applied, scale * optim::clip_factor(result.grad_norm, spec_->clip)};
  for (const ParameterGroup& group : groups) {
    commit.rates.push_back(group.optimizer.lr * (own_lr == 0 ? 1 : result.lr / own_lr));
  }
  commit.rates.back() = result.lr;
  coordinator_.tell_stages(commit);
  return last_step_ = result;
}

Batch Deployment::predict(const Batch& input) {
  const Microbatches inputs = split(input);
  return gather(recovering(
      false, [&] { return run(deal({}, static_cast<int>(inputs.size())), inputs, nullptr); }));
}

Microbatches Deployment::losses(const Batch& input, const Batch& target) {
  const Microbatches inputs = split(input);
  return recovering(false, [&] {
    return run(deal({.with_loss = true}, static_cast<int>(inputs.size())), inputs, &target);
  });
}

}  // namespace troupe::pipeline
