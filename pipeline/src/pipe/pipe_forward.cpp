// A pipe as one function of the driver's autograd graph.

#include <algorithm>
#include <atomic>

#include "pipe/driver_client.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe {
namespace {

using pipeline::Microbatches;

/// A forward pass whose activations the stages keep, until its backward pass or its graph's end.
class OpenPass {
 public:
  explicit OpenPass(std::weak_ptr<pipeline::DriverClient> pipe) : pipe_(std::move(pipe)) {}
  OpenPass(const OpenPass&) = delete;
  OpenPass& operator=(const OpenPass&) = delete;

  ~OpenPass() {
    if (const auto pipe = pipe_.lock()) pipe->drop_forward(ticket_);
  }

  uint64_t ticket() const { return ticket_; }

  Tensors backward(const std::vector<Tensors>& gradients) {
    const auto pipe = pipe_.lock();
    if (!pipe)
      throw Error("backward: a pipe's output takes one backward pass, while the pipe lives");
    Tensors returned = pipe->perform(pipeline::RunBackward{ticket_, gradients}).tensors;
    pipe_.reset();
    return returned;
  }

 private:
  static inline std::atomic<uint64_t> tickets = 0;

  std::weak_ptr<pipeline::DriverClient> pipe_;
  uint64_t ticket_ = ++tickets;
};

}  // namespace

Batch Pipe::forward(const Batch& input) {
  if (!grad_enabled()) return gather(driver_->run({{.training = true}, input}).outputs);
  const auto open = std::make_shared<OpenPass>(driver_);
  const pipeline::Pass kind{.training = true, .for_backward = true};
  Microbatches outputs =
      driver_->run({.kind = kind, .input = input, .ticket = open->ticket()}).outputs;
  const Microbatches inputs = scatter(input, driver_->spec().wishes.microbatches);

  // The operands are all the microbatches' tensors. The last one stands for the parameters, so that
  // the function is recorded even if no input requires a gradient.
  Tensors operands;
  Tensors results;
  std::vector<size_t> counts;
  for (const Batch& batch : inputs) std::ranges::copy(batch.unpack(), std::back_inserter(operands));
  operands.push_back(zeros({}).requires_grad_());
  for (const Batch& batch : outputs) {
    std::ranges::copy(batch.unpack(), std::back_inserter(results));
    counts.push_back(batch.unpack().size());
  }
  const auto backward = [counts, open](const Tensors& grads, autograd::Needs) {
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

}  // namespace troupe
