#include "troupe/pipeline/chain.hpp"

#include <algorithm>

#include "model/built_layer.hpp"
#include "model/inventory.hpp"
#include "model/wiring.hpp"
#include "troupe/tensor/autograd.hpp"

namespace troupe {

Chain::Chain(const Model& model, uint64_t seed) {
  const pipeline::Wiring checked(model);
  const pipeline::Inventory inventory = pipeline::take_inventory(model);
  if (std::ranges::any_of(inventory, &pipeline::TensorInfo::asks_for_blocks)) {
    throw InputError("a Chain cannot hold quantized weights; run the model in a Pipe");
  }
  for (int i = 0; i < std::ssize(model.layers); ++i) layers_.emplace_back(model, i, seed);
  for (const pipeline::TensorInfo& info : inventory) {
    const std::vector<nn::NamedTensor>& own = layers_[info.owner.layer].tensors();
    const Tensor& leader =
        tensors_.emplace_back(*std::ranges::find(own, info.owner.name, &nn::NamedTensor::name))
            .tensor;
    for (const auto& [layer, name] : info.uses) {
      if (name != info.owner.name) nn::tie(leader, layers_[layer].tensor(name));
    }
  }
}

Chain::~Chain() = default;

Batch Chain::forward(const Batch& input) {
  SkipTracker skips;
  Batch batch = input;
  for (const BuiltLayer& layer : layers_) batch = layer.forward(batch, skips);
  return batch;
}

Batch Chain::forward(const Batch& input, const MicrobatchKey& key) {
  SkipTracker skips;
  Batch batch = input;
  for (const BuiltLayer& layer : layers_) batch = layer.forward(batch, skips, key);
  return batch;
}

void Chain::train(bool training) {
  for (const BuiltLayer& layer : layers_) layer.module().train(training);
}

Tensors Chain::parameters() const { return nn::parameters_of(tensors_); }
Weights Chain::weights() const { return nn::weights_of(tensors_); }
void Chain::load(const Weights& weights) { nn::load_into(tensors_, weights); }

}  // namespace troupe
