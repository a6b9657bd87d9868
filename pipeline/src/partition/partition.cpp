#include "partition/partition.hpp"

#include <algorithm>

namespace troupe::pipeline {

Partition::Partition(const Job& job, const Model& model, int index)
    : range_(job, model, index), seed_(job.seed), recompute_(job.recompute) {
  if (job.graphs) captured_.emplace(range_);
}

Values Partition::forward(const Pass& pass, int microbatch, Values inputs,
                          nn::Observations& observations) {
  if (std::exchange(session_, pass.session) != pass.session) cache_.reset();
  nn::Observations* noted = pass.training ? &observations : nullptr;
  if (!pass.for_backward) return run(pass, microbatch, std::move(inputs), nullptr, noted);

  Tape& tape = tapes_[{pass.id, microbatch}];
  if (!recomputes(recompute_, microbatch, pass.microbatches)) {
    return run(pass, microbatch, std::move(inputs), &tape, noted);
  }
  Values outputs = run(pass, microbatch, inputs, nullptr, noted);
  tape.inputs = std::move(inputs);
  tape.is_constant = std::ranges::none_of(outputs, [](const auto& wire) {
    return std::ranges::any_of(wire.second.unpack(), &Tensor::requires_grad);
  });
  return outputs;
}

Values Partition::run(const Pass& pass, int microbatch, Values inputs, Tape* tape,
                      nn::Observations* observations) {
  nn::Observations ignored;
  nn::Observations& noted = observations != nullptr ? *observations : ignored;
  const MicrobatchKey key{seed_, pass.step, pass.earlier_microbatches + microbatch};
  const bool is_cached = pass.session != 0;
  if (const auto captured = captured_ && !is_cached ? captured_->idle(pass, inputs) : nullptr) {
    if (tape != nullptr) tape->captured = captured;
    return captured->forward(key, inputs, noted);
  }
  const nn::Observations::Scope observing(noted);
  return range_.forward(
      pass, [&](int layer) { return RandomState{key.for_layer(layer)}; }, std::move(inputs),
      tape != nullptr ? &tape->segments : nullptr, is_cached ? &cache_ : nullptr);
}

ValueGradients Partition::backward(const Pass& pass, int microbatch, ValueGradients gradients,
                                   bool split, const LayerRange::LayerDone& done) {
  Tape& tape = tapes_.at({pass.id, microbatch});
  if (tape.is_constant) {
    gradients.clear();
    for (const auto& [id, batch] : *tape.inputs) gradients[id].resize(batch.unpack().size());
  } else {
    if (tape.inputs) run(pass, microbatch, *std::exchange(tape.inputs, {}), &tape, nullptr);
    if (tape.captured) {
      gradients = tape.captured->backward(gradients, split);
    } else if (split) {
      autograd::DeferredGradients deferred;
      gradients = range_.backward(
          pass, tape.segments, std::move(gradients), {.sink = deferred.sink()},
          [&](int layer) { tape.weights.emplace_back(layer, std::exchange(deferred, {})); });
    } else {
      gradients = range_.backward(pass, tape.segments, std::move(gradients), {}, done);
    }
  }
  if (!split) finish(pass, microbatch, done);
  return gradients;
}

void Partition::weight_gradient(const Pass& pass, int microbatch,
                                const LayerRange::LayerDone& done) {
  Tape& tape = tapes_.at({pass.id, microbatch});
  if (tape.captured) tape.captured->weight_gradient();
  for (auto& [layer, deferred] : tape.weights) {
    deferred.accumulate();
    if (done) done(layer);
  }
  finish(pass, microbatch, done);
}

void Partition::finish(const Pass& pass, int microbatch, const LayerRange::LayerDone& done) {
  tapes_.erase({pass.id, microbatch});
  if (!done) return;
  for (const BuiltLayer& layer : layers()) done(layer.index());
}

void Partition::forget(const Pass& pass) {
  std::erase_if(tapes_, [&](const auto& entry) { return entry.first.first == pass.id; });
}

// The captured graphs are dropped too. A capture may have broken off, and after running out of
// memory the next batch may need the graphs' memory.
void Partition::forget_all() {
  tapes_.clear();
  cache_.reset();
  if (captured_) captured_.emplace(range_);
}

}  // namespace troupe::pipeline
