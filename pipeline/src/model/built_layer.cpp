#include "model/built_layer.hpp"

#include <algorithm>

#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/random.hpp"

namespace troupe {
namespace {

/// Two parameters that a layer has tied count as one, under the leader's name. Throws if a
/// follower's leader is outside the layer.
void drop_followers(std::vector<nn::NamedTensor>& tensors) {
  const auto follows = [](const nn::NamedTensor& x) { return x.tensor.is_follower(); };
  for (const nn::NamedTensor& named : tensors) {
    const auto leads = [&](const auto& other) { return other.tensor.is(named.tensor.leader()); };
    if (!follows(named) || std::ranges::any_of(tensors, leads)) continue;
    throw InputError("'{}' is tied to a tensor outside its layer; use Model::ties", named.name);
  }
  std::erase_if(tensors, follows);
}

}  // namespace

BuiltLayer::BuiltLayer(const Model& model, int index, uint64_t seed, const NameFilter& is_given,
                       Device device)
    : index_(index), spec_(model.layers.at(index)) {
  {
    const nn::SkipInit untouched;
    build(seed);
  }
  const auto needs_values = [&](const std::string& name) { return !is_given || !is_given(name); };
  if (std::ranges::any_of(tensors_, needs_values, &nn::NamedTensor::name)) fill(seed, needs_values);
  if (device.is_cpu()) return;
  for (const nn::NamedTensor& named : tensors_) {
    const Tensor& x = named.tensor;
    x.set_data(needs_values(named.name) ? x.detach().to(device)
                                        : empty(x.shape(), {x.dtype(), device}));
  }
}

// Initializes the parameters, each keyed by its full name. A constructor that adjusts its
// parameters needs their values before those names are known. Such a layer is built again, with
// random numbers that are keyed by the layer's name.
void BuiltLayer::fill(uint64_t seed, const NameFilter& needs_values) {
  const auto adjusted = [](const nn::NamedTensor& named) {
    return named.is_parameter() && named.tensor.storage()->version() > 0;
  };
  if (std::ranges::any_of(tensors_, adjusted)) {
    build(seed);
    return;
  }
  for (const nn::NamedTensor& named : tensors_) {
    if (needs_values(named.name)) named.initialize(seed);
  }
}

void BuiltLayer::build(uint64_t seed) {
  const UseRandomKey key(random_key(seed, spec_.name));
  const NoGrad no_grad;
  module_ = spec_.build ? spec_.build() : nullptr;
  if (dynamic_cast<nn::Layer*>(module_.get()) == nullptr &&
      dynamic_cast<BatchLayer*>(module_.get()) == nullptr) {
    throw TypeError("the layer '{}' is neither an nn::Layer nor a BatchLayer", spec_.name);
  }
  tensors_ = module_->named_tensors(spec_.prefix.value_or(spec_.name));
  drop_followers(tensors_);
}

const Tensor& BuiltLayer::tensor(const std::string& name) const {
  const auto found = std::ranges::find(tensors_, name, &nn::NamedTensor::name);
  if (found == tensors_.end()) throw Error("the layer '{}' has no tensor '{}'", spec_.name, name);
  return found->tensor;
}

Batch BuiltLayer::forward(const Batch& input, SkipTracker& skips, std::any* cache) const {
  return skips.run(spec_.skips, [&]() -> Batch {
    if (auto* layer = dynamic_cast<BatchLayer*>(module_.get())) {
      return cache != nullptr ? layer->forward_cached(input, *cache) : layer->forward(input);
    }
    return dynamic_cast<nn::Layer&>(*module_).forward(input.tensor());
  });
}

Batch BuiltLayer::forward(const Batch& input, SkipTracker& skips, const MicrobatchKey& key) const {
  const UseRandomKey scope(key.for_layer(index_));
  return forward(input, skips);
}

uint64_t MicrobatchKey::for_layer(int layer) const {
  return random_key({seed, static_cast<uint64_t>(step), static_cast<uint64_t>(microbatch),
                     static_cast<uint64_t>(layer)});
}

}  // namespace troupe
