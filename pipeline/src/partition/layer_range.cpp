#include "partition/layer_range.hpp"

#include <algorithm>

#include "model/held_weights.hpp"
#include "model/loss_sum.hpp"
#include "troupe/tensor/creation.hpp"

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

}  // namespace

LayerRange::LayerRange(const Job& job, const Model& model, int partition)
    : wiring_(model),
      device_(job.mesh.devices[job.placement[partition]]),
      precision_(job.precision) {
  layers_.reserve(job.balance[partition]);
  for (int layer = job.first_layer(partition); layer < job.first_layer(partition + 1); ++layer) {
    layers_.push_back(build_held(model, layer, job.inventory, job.seed, device_));
  }
  if (partition + 1 == std::ssize(job.placement)) loss_ = find_loss(job.loss);
}

// A pass that will be recomputed still records, because the receivers must know which tensors
// require a gradient. It drops each layer's graph at once.
Values LayerRange::forward(const Pass& pass, const Randomness& randomness, Values values,
                           std::vector<Segment>* keep, std::any* cache) const {
  const GradMode recording(pass.for_backward);
  const UsePrecision precision(precision_);
  const Wires wires = wiring_.wires(pass.with_loss);
  const int last = layers_.back().index() + (pass.with_loss && loss_ ? 1 : 0);
  for (const BuiltLayer& layer : layers_) layer.module().train(pass.training);

  for (int layer = layers_.front().index(); layer <= last; ++layer) try {
      const UseRandomKey random(randomness(layer));
      Segment segment = run_layer(wires, layer, values, cache);
      if (keep != nullptr) keep->push_back(std::move(segment));
    } catch (...) {
      blame(layer);
    }
  return values;
}

LayerRange::Segment LayerRange::run_layer(const Wires& wires, int layer, Values& values,
                                          std::any* cache) const {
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
    output = LossSum::pack(loss_(inputs[Wiring::into(layer)], inputs[wiring_.target()]));
  } else {
    const BuiltLayer& built = layers_[layer - layers_.front().index()];
    for (const nn::NamedTensor& named : built.tensors()) watch.add(named.tensor);
    output = built.forward(inputs[Wiring::into(layer)], skips, cache);
  }
  // The memory may be shared, and a pass may be repeated or undone.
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
    for (const Tensor& tensor : tensors) results.push_back(tensor.to(device_));
  }
  results = segment.send.emplace(results).take_values();
  for (std::span<const Tensor> rest = results; const auto& [id, count] : segment.outputs) {
    values[id] = values[id].repack(rest.first(count));
    rest = rest.subspan(count);
  }
  return segment;
}

ValueGradients LayerRange::backward(const Pass& pass, std::vector<Segment>& segments,
                                    ValueGradients gradients,
                                    const autograd::BackwardOptions& options,
                                    const LayerDone& done) const {
  if (pass.with_loss && loss_) gradients[wiring_.result()] = {ones({}, {DType::f64, device_})};
  for (size_t i = segments.size(); i-- > 0;) {
    Segment& segment = segments[i];
    try {
      Tensors incoming;
      for (const auto& [id, count] : segment.outputs) {
        Tensors tensors = std::move(gradients.extract(id).mapped());
        tensors.resize(count);  // Of the loss's results, only the sum has a gradient.
        std::ranges::move(tensors, std::back_inserter(incoming));
      }
      segment.send->backward(incoming, options);
      for (auto& [id, recv] : segment.inputs) gradients[id] = recv.take_gradients();
    } catch (...) {
      blame(segment.layer);
    }
    if (done) done(segment.layer);
    if (!options.retain_graph) segments.pop_back();
  }
  return gradients;
}

void LayerRange::blame(int layer) const {
  const std::string name =
      layer == wiring_.loss_layer()
          ? "the loss"
          : fmt::format("layer '{}'", layers_[layer - layers_.front().index()].spec().name);
  try {
    throw;
  } catch (const OutOfMemory& error) {
    throw OutOfMemory("{}: {}", name, error.what());
  } catch (...) {
    throw Error("{}: {}", name, current_error());
  }
}

}  // namespace troupe::pipeline
