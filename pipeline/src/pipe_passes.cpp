// Running batches through a pipe, and ending its steps.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "pipe_impl.hpp"
#include "schedules/builder.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe {

using namespace pipeline;  // NOLINT(google-build-using-namespace)

namespace {

/// The stages' graphs begin afresh, so the driver's history stays here.
Batch for_sending(const Batch& batch, bool differentiable) {
  Tensors tensors = batch.unpack();
  for (Tensor& x : tensors) x = x.detach().requires_grad_(differentiable && x.requires_grad());
  return batch.repack(tensors);
}

std::vector<Batch> split(const Batch& batch, int microbatches) {
  check({}, batch);
  return scatter(batch, microbatches);
}

}  // namespace

Pipe::Impl::Microbatches Pipe::Impl::run(Pass& pass, const Microbatches& inputs,
                                         const Batch* target) {
  const Job& job = coordinator_.job();
  const auto count = static_cast<int>(inputs.size());
  Microbatches targets;
  if (target != nullptr) {
    // A loss that needs no target gets the empty batch, and one that needs no rows gets it whole.
    const bool has_rows = std::ranges::any_of(*target, &Value::is_split);
    targets = has_rows ? split(*target, microbatches_) : Microbatches(count, *target);
    if (targets.size() != inputs.size()) {
      throw ShapeError("the input splits into {} microbatches, but the target into {}", count,
                       targets.size());
    }
  }
  pass.epoch = coordinator_.epoch();
  pass.id = ++passes_;
  pass.microbatches = count;
  pass.with_loss = target != nullptr;
  pass.step = steps_;
  pass.earlier_microbatches = pass.training ? pending_.microbatches : 0;

  current_stream()->synchronize();
  send_schedule(pass, pass.with_loss && pass.for_backward
                          ? training_schedule(count)
                          : schedules::forward_only(job.placement, coordinator_.stages(), count));
  for (int i = 0; i < count; ++i) {
    coordinator_.tell(job.address_of(0), Activations{pass, i, Wiring::into(0),
                                                     for_sending(inputs[i], !pass.with_loss)});
    if (!pass.with_loss) continue;
    coordinator_.tell(job.address_of(wiring_.loss_layer()),
                      Activations{pass, i, wiring_.target(), for_sending(targets[i], false)});
  }
  if (pass.training) pending_.microbatches += count;

  Microbatches outputs(count);
  for (Activations& result : coordinator_.await<Activations>(count)) {
    outputs.at(result.microbatch) = for_sending(result.batch, false);
  }
  if (!pass.with_loss || !pass.for_backward) raise_late_faults();  // Or else the step does.
  return outputs;
}

void Pipe::Impl::raise_late_faults() {
  if (devices().front().is_cuda()) coordinator_.sync();
}

void Pipe::Impl::send_schedule(const Pass& pass, const Schedule& schedule) {
  const Job& job = coordinator_.job();
  const std::vector<Transfer> transfers = pass_transfers(job, wiring_, pass, schedule);
  for (int stage = 0; stage < coordinator_.stages(); ++stage) {
    coordinator_.tell(job.stage_address(stage),
                      Run{pass, schedule.actions[stage], transfers_of(stage, transfers)});
  }
}

const Schedule& Pipe::Impl::training_schedule(int microbatches) {
  if (!schedules_.contains(microbatches)) {
    Schedule schedule = plan_.schedule(coordinator_.stages(), microbatches);
    validate(schedule, coordinator_.stages(), microbatches);
    if (schedule.placement != plan_.placement) {
      throw InputError("the schedule moves its partitions when there are {} microbatches",
                       microbatches);
    }
    schedules_[microbatches] = std::move(schedule);
  }
  return schedules_[microbatches];
}

Score Pipe::Impl::accumulate(const Batch& input, const Batch& target, bool wait) {
  if (pending_.from_caller) {
    throw Error("accumulate: this step has gradients from forward(); call step() first");
  }
  return recovering(true, [&] {
    Pass pass{.training = true, .for_backward = true};
    Tally own;
    for (const Batch& loss : run(pass, split(input, microbatches_), &target)) {
      own.add(loss);
      pending_.tally.add(loss);
    }
    pending_.from_loss = true;
    if (wait) coordinator_.sync();
    return own.score();
  });
}

/// A forward pass whose activations the stages keep, until its backward pass or its graph's end.
class Pipe::Impl::OpenPass {
 public:
  OpenPass(std::weak_ptr<Impl> pipe, const Pass& pass) : pipe_(std::move(pipe)), pass_(pass) {}
  OpenPass(const OpenPass&) = delete;
  OpenPass& operator=(const OpenPass&) = delete;

  ~OpenPass() {
    if (const auto pipe = pipe_.lock()) pipe->coordinator_.tell_stages(Forget{pass_});
  }

  Tensors backward(const std::vector<Tensors>& gradients) {
    const auto pipe = pipe_.lock();
    if (!pipe)
      throw Error("backward: a pipe's output takes one backward pass, while the pipe lives");
    if (pass_.step != pipe->steps_ || pass_.epoch != pipe->coordinator_.epoch()) {
      throw Error("backward: the pipe has taken a step or failed since this forward pass");
    }
    if (pipe->pending_.from_loss) {
      throw Error("backward: this step has gradients from accumulate(); call step() first");
    }
    pipe_.reset();
    return pipe->backward(pass_, gradients);
  }

 private:
  std::weak_ptr<Impl> pipe_;
  Pass pass_;
};

Batch Pipe::Impl::forward(const Batch& input) {
  Pass pass{.training = true, .for_backward = grad_enabled()};
  const Microbatches inputs = split(input, microbatches_);
  Microbatches outputs = recovering(true, [&] { return run(pass, inputs, nullptr); });
  if (!pass.for_backward) return gather(outputs);

  // To autograd the pipe is one function of all the microbatches' tensors. The last operand stands
  // for the parameters, so that it is recorded even if no input requires a gradient.
  Tensors operands;
  Tensors results;
  std::vector<size_t> counts;
  for (const Batch& batch : inputs) std::ranges::copy(batch.unpack(), std::back_inserter(operands));
  operands.push_back(zeros({}).requires_grad_());
  for (const Batch& batch : outputs) {
    std::ranges::copy(batch.unpack(), std::back_inserter(results));
    counts.push_back(batch.unpack().size());
  }
  const auto backward = [counts, open = std::make_shared<OpenPass>(weak_from_this(), pass)](
                            const Tensors& grads, autograd::Needs) {
    std::vector<Tensors> by_microbatch;
    for (auto next = grads.begin(); const size_t count : counts) {
      by_microbatch.emplace_back(next, next + static_cast<ptrdiff_t>(count));
      next += static_cast<ptrdiff_t>(count);
    }
    const Tensors returned = open->backward(by_microbatch);
    autograd::Gradients gradients(returned.begin(), returned.end());
    gradients.emplace_back();
    return gradients;
  };
  results = autograd::record("pipe", operands, std::move(results), backward);
  std::span<const Tensor> rest = results;
  for (size_t i = 0; i < outputs.size(); rest = rest.subspan(counts[i++])) {
    outputs[i] = outputs[i].repack(rest.first(counts[i]));
  }
  return gather(outputs);
}

Tensors Pipe::Impl::backward(const Pass& pass, const std::vector<Tensors>& gradients) {
  return recovering(true, [&] {
    const Job& job = coordinator_.job();
    const int last = wiring_.loss_layer() - 1;
    current_stream()->synchronize();
    send_schedule(
        pass, schedules::backward_only(job.placement, coordinator_.stages(), pass.microbatches));
    for (int i = 0; i < pass.microbatches; ++i) {
      coordinator_.tell(job.address_of(last),
                        Gradients{pass, i, Wiring::into(last + 1), gradients[i]});
    }
    // These come only once every stage has done its part.
    std::vector<Gradients> replies = coordinator_.await<Gradients>(pass.microbatches);
    std::ranges::sort(replies, {}, &Gradients::microbatch);
    Tensors returned;
    for (const Gradients& reply : replies) {
      std::ranges::copy(reply.tensors, std::back_inserter(returned));
    }
    raise_late_faults();
    pending_.from_caller = true;
    return returned;
  });
}

StepResult Pipe::Impl::step(std::optional<double> lr) {
  if (!pending_.from_loss && !pending_.from_caller) {
    throw Error(
        "step: there are no gradients; call accumulate(), or backward on forward()'s output");
  }
  std::vector<double> squares(coordinator_.job().inventory.size());
  recovering(true, [&] {
    coordinator_.tell_stages(Measure{});
    for (const Measured& report : coordinator_.await<Measured>(coordinator_.stages())) {
      for (const auto& [tensor, value] : report.norms) squares.at(tensor) = value;
    }
  });

  const Pending pending = std::exchange(pending_, {});
  const double scale = pending.from_loss ? 1 / pending.tally.count() : 1;
  const std::vector<ParameterGroup>& groups = coordinator_.job().groups;
  const double own_lr = groups.back().optimizer.lr;
  StepResult result{pending.from_loss ? pending.tally.score() : Score{}};
  result.step = ++steps_;
  result.lr = lr.value_or(own_lr);
  result.grad_norm = scale * std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
  result.applied = std::isfinite(result.loss) && std::isfinite(result.grad_norm);

  Commit commit{result.applied, scale * optim::clip_factor(result.grad_norm, clip_)};
  for (const ParameterGroup& group : groups) {
    commit.rates.push_back(group.optimizer.lr * (own_lr == 0 ? 1 : result.lr / own_lr));
  }
  commit.rates.back() = result.lr;
  coordinator_.tell_stages(commit);
  return result;
}

Batch Pipe::Impl::predict(const Batch& input) {
  Pass pass;
  return gather(recovering(false, [&] { return run(pass, split(input, microbatches_), nullptr); }));
}

void Pipe::Impl::evaluate(const Batch& input, const Batch& target, Tally& tally) {
  Pass pass;
  recovering(false, [&] {
    for (const Batch& loss : run(pass, split(input, microbatches_), &target)) tally.add(loss);
  });
}

}  // namespace troupe
