#include "partition.hpp"

#include <algorithm>

#include "tally.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/random.hpp"

namespace troupe::pipeline {
namespace {

/// Notices whether tensors are changed in place.
class ChangeWatch {
 public:
  void add(const Tensor& tensor) { versions_.emplace_back(tensor, tensor.storage()->version()); }

  bool any_changed() const {
    return std::ranges::any_of(versions_, [](const auto& entry) {
      return entry.first.storage()->version() != entry.second;
    });
  }

 private:
  std::vector<std::pair<Tensor, uint64_t>> versions_;
};

bool is_given(const Job& job, int layer) {
  return std::ranges::all_of(job.inventory, [&](const TensorInfo& info) {
    return info.given || std::ranges::count(info.uses, layer, &TensorInfo::Use::layer) == 0;
  });
}

}  // namespace

Partition::Partition(const Job& job, const Model& model, int index)
    : wiring_(model), seed_(job.seed), recompute_(job.recompute) {
  for (int layer = job.first_layer(index); layer < job.first_layer(index + 1); ++layer) {
    layers_.emplace_back(model, layer, job.seed, !is_given(job, layer));
  }
  if (index + 1 == std::ssize(job.placement)) loss_ = find_loss(job.loss);
}

Values Partition::forward(const Pass& pass, int microbatch, Values inputs,
                          nn::Observations& observations) {
  nn::Observations ignored;
  const nn::Observations::Scope observing(pass.training ? observations : ignored);
  if (!pass.for_backward) return run(pass, microbatch, std::move(inputs), nullptr);

  Tape& tape = tapes_[{pass.id, microbatch}];
  if (!recomputes(recompute_, microbatch, pass.microbatches)) {
    return run(pass, microbatch, std::move(inputs), &tape.segments);
  }
  Values outputs = run(pass, microbatch, inputs, nullptr);
  tape.inputs = std::move(inputs);
  tape.is_constant = std::ranges::none_of(outputs, [](const auto& wire) {
    return std::ranges::any_of(wire.second.unpack(), &Tensor::requires_grad);
  });
  return outputs;
}

// A pass that will be recomputed still records, because the receivers must know which tensors
// require a gradient. It drops each layer's graph at once.
Values Partition::run(const Pass& pass, int microbatch, Values values,
                      std::vector<Segment>* keep) const {
  const GradMode recording(pass.for_backward);
  const Wires wires = wiring_.wires(pass.with_loss);
  const MicrobatchKey key{seed_, pass.step, pass.earlier_microbatches + microbatch};
  const int last = layers_.back().index() + (pass.with_loss && loss_ ? 1 : 0);
  for (const BuiltLayer& layer : layers_) layer.module().train(pass.training);

  for (int layer = layers_.front().index(); layer <= last; ++layer) try {
      Segment segment = run_layer(wires, layer, key, values);
      if (keep != nullptr) keep->push_back(std::move(segment));
    } catch (...) {
      throw Error("{}: {}", name_of(layer), current_error());
    }
  return values;
}

Partition::Segment Partition::run_layer(const Wires& wires, int layer, const MicrobatchKey& key,
                                        Values& values) const {
  Segment segment{layer};
  SkipTracker skips;
  Values inputs;
  ChangeWatch watch;
  for (const auto& [id, wire] : wires) {
    if (wire.to != layer) continue;
    const Batch arrived = std::move(values.extract(id).mapped());
    Recv& recv = segment.inputs.emplace_back(id, arrived.unpack()).second;
    const Tensors tensors = recv.take_values();
    for (const Tensor& tensor : tensors) watch.add(tensor);
    inputs[id] = arrived.repack(tensors);
    if (!wire.skip.empty()) skips.put(wire.skip, tensors.empty() ? Tensor() : tensors[0]);
  }

  Batch output;
  if (layer == wiring_.loss_layer()) {
    const UseRandomKey random(key.for_layer(layer));
    output = Tally::pack(loss_(inputs[Wiring::into(layer)], inputs[wiring_.target()]));
  } else {
    const BuiltLayer& built = layers_[layer - layers_.front().index()];
    for (const nn::NamedTensor& named : built.tensors()) watch.add(named.tensor);
    output = built.forward(inputs[Wiring::into(layer)], skips, key);
  }
  // Others may share that memory, and a pass may be repeated or undone.
  if (watch.any_changed()) {
    throw Error(
        "it changed its input, a parameter or a buffer in place; clone() an input first, "
        "and change buffers through observe()");
  }

  Tensors results;
  for (const auto& [id, wire] : wires) {
    if (wire.from != layer) continue;
    values[id] = wire.skip.empty() ? output : Batch(skips.take(wire.skip));
    const Tensors tensors = values[id].unpack();
    segment.outputs.emplace_back(id, tensors.size());
    results.insert(results.end(), tensors.begin(), tensors.end());
  }
  results = segment.send.emplace(results).take_values();
  for (std::span<const Tensor> rest = results; const auto& [id, count] : segment.outputs) {
    values[id] = values[id].repack(rest.first(count));
    rest = rest.subspan(count);
  }
  return segment;
}

ValueGradients Partition::backward(const Pass& pass, int microbatch, ValueGradients gradients,
                                   bool split) {
  Tape& tape = tapes_.at({pass.id, microbatch});
  if (pass.with_loss && loss_) gradients[wiring_.result()] = {ones({}, DType::f64)};
  if (tape.is_constant) {
    gradients.clear();
    for (const auto& [id, batch] : *tape.inputs) gradients[id].resize(batch.unpack().size());
  } else if (tape.inputs) {
    nn::Observations repeated;
    const nn::Observations::Scope observing(repeated);
    run(pass, microbatch, *std::exchange(tape.inputs, {}), &tape.segments);
  }

  autograd::BackwardOptions options;
  if (split) options.sink = tape.weights.sink();
  for (; !tape.segments.empty(); tape.segments.pop_back()) try {
      Segment& segment = tape.segments.back();
      Tensors incoming;
      for (const auto& [id, count] : segment.outputs) {
        Tensors tensors = std::move(gradients.extract(id).mapped());
        tensors.resize(count);  // Of the loss's results, only the sum has one.
        std::ranges::move(tensors, std::back_inserter(incoming));
      }
      segment.send->backward(incoming, options);
      for (auto& [id, recv] : segment.inputs) gradients[id] = recv.take_gradients();
    } catch (...) {
      throw Error("{}: {}", name_of(tape.segments.back().layer), current_error());
    }
  if (!split) tapes_.erase({pass.id, microbatch});
  return gradients;
}

void Partition::weight_gradient(const Pass& pass, int microbatch) {
  tapes_.at({pass.id, microbatch}).weights.accumulate();
  tapes_.erase({pass.id, microbatch});
}

void Partition::forget(const Pass& pass) {
  std::erase_if(tapes_, [&](const auto& entry) { return entry.first.first == pass.id; });
}

void Partition::forget_all() { tapes_.clear(); }

std::string Partition::name_of(int layer) const {
  if (layer == wiring_.loss_layer()) return "the loss";
  return fmt::format("layer '{}'", layers_[layer - layers_.front().index()].spec().name);
}

}  // namespace troupe::pipeline
