#include "partition/captured_pass.hpp"

#include <algorithm>
#include <bit>

#include "troupe/tensor/conditional_gradient.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::pipeline {
namespace {

// These take `Values` and `ValueGradients` alike.

Tensors tensors_of(const Batch& batch) { return batch.unpack(); }
Tensors tensors_of(const Tensors& tensors) { return tensors; }
void replace(Batch& batch, const Tensors& tensors) { batch = batch.repack(tensors); }
void replace(Tensors& old, const Tensors& tensors) { old = tensors; }

/// New memory with the same values, and the same marks for requiring a gradient.
template <class Wires>
Wires cloned(Wires wires) {
  for (auto& [id, carried] : wires) {
    Tensors tensors = tensors_of(carried);
    for (Tensor& x : tensors) {
      if (x.defined()) x = x.detach().clone().requires_grad_(x.requires_grad());
    }
    replace(carried, tensors);
  }
  return wires;
}

template <class Wires>
void overwrite(const Wires& places, const Wires& wires) {
  for (const auto& [id, carried] : wires) {
    const Tensors targets = tensors_of(places.at(id));
    for (size_t i = 0; const Tensor& x : tensors_of(carried)) {
      if (const Tensor& target = targets[i++]; x.defined()) target.detach().copy_(x.detach());
    }
  }
}

/// Describes everything but the tensors' elements.
template <class Wires>
std::string signature_of(const Wires& wires, bool variant) {
  const Parcel parcel = encode(std::tuple(wires, variant), wire::TensorMode::live);
  std::string text = parcel.body;
  for (const Tensor& x : parcel.tensors) {
    text += fmt::format("{}{}{}", x.dtype(), x.shape(), x.requires_grad());
  }
  return text;
}

}  // namespace

CapturedPass::CapturedPass(const LayerRange& range, const Pass& pass, const Values& inputs)
    : range_(&range),
      pass_(pass),
      keys_(empty({std::ssize(range.layers()) + 1, 2}, {DType::i64, range.device()})),
      inputs_(cloned(inputs)),
      forward_(range.device(), [this] {
        observations_.clear();
        segments_.clear();
        const nn::Observations::Scope observing(observations_);
        const auto randomness = [this](int layer) {
          return RandomState{.tensor = keys_[layer - range_->layers().front().index()]};
        };
        outputs_ = range_->forward(pass_, randomness, inputs_, &segments_);
      }) {}

Values CapturedPass::forward(const MicrobatchKey& key, const Values& inputs,
                             nn::Observations& observations) {
  std::vector<int64_t> keys(keys_.numel());
  for (int i = 0; i < keys_.size(0); ++i) {
    keys[2UL * i] = std::bit_cast<int64_t>(key.for_layer(range_->layers().front().index() + i));
  }
  keys_.copy_(tensor(keys, keys_.shape()));
  overwrite(inputs_, inputs);
  forward_.replay();
  observations.add_copies(observations_);
  return cloned(outputs_);  // The next microbatch may replay before the receivers are done.
}

CapturedPass::Reverse CapturedPass::capture_reverse(const ValueGradients& gradients, bool split) {
  Reverse reverse{cloned(gradients)};
  autograd::DeferredGradients deferred;
  reverse.inputs.emplace(range_->device(), [&] {
    deferred = {};
    autograd::BackwardOptions options{.retain_graph = true};
    if (split) options.sink = deferred.sink();
    reverse.outgoing = range_->backward(pass_, segments_, reverse.incoming, options);
  });
  if (split) {
    reverse.weights.emplace(range_->device(),
                            [&] { autograd::DeferredGradients(deferred).accumulate(); });
  }
  return reverse;
}

ValueGradients CapturedPass::backward(const ValueGradients& gradients, bool split) {
  const std::string signature = signature_of(gradients, split);
  if (!reverses_.contains(signature)) reverses_[signature] = capture_reverse(gradients, split);
  latest_ = &reverses_[signature];
  overwrite(latest_->incoming, gradients);
  latest_->inputs->replay();
  ValueGradients outgoing = latest_->outgoing;
  for (auto& [id, tensors] : outgoing) {
    std::ranges::transform(tensors, tensors.begin(), autograd::if_it_exists);
  }
  return cloned(outgoing);
}

void CapturedPass::weight_gradient() { latest_->weights->replay(); }

std::shared_ptr<CapturedPass> CapturedPasses::idle(const Pass& pass, const Values& inputs) {
  // Uneven microbatches have two shapes, and so may those of a shorter batch.
  constexpr size_t most_kinds = 4;
  if (!pass.for_backward) return nullptr;
  std::string signature = signature_of(inputs, pass.with_loss);
  const auto known = std::ranges::find(kinds_, signature, &Kind::signature);
  if (known == kinds_.end()) {
    if (kinds_.size() == most_kinds) kinds_.erase(kinds_.begin());
    kinds_.push_back({std::move(signature)});
    return nullptr;
  }
  std::rotate(known, known + 1, kinds_.end());
  auto& passes = kinds_.back().passes;
  const auto free = std::ranges::find(passes, 1, &std::shared_ptr<CapturedPass>::use_count);
  if (free != passes.end()) return *free;
  return passes.emplace_back(std::make_shared<CapturedPass>(*range_, pass, inputs));
}

}  // namespace troupe::pipeline
