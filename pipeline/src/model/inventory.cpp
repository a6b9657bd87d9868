#include "model/inventory.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "model/built_layer.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe::pipeline {
namespace {

using Positions = std::map<std::string, size_t>;

void join(Inventory& all, const Positions& positions, const Model::Tie& tie) {
  const auto parameter = [&](const std::string& name) -> TensorInfo& {
    const auto found = positions.find(name);
    if (found == positions.end() || !all[found->second].is_parameter) {
      throw InputError("a tie names '{}', which is no parameter of the model", name);
    }
    return all[found->second];
  };
  TensorInfo& leader = parameter(tie.leader);
  TensorInfo& follower = parameter(tie.follower);
  if (&leader == &follower || leader.uses.empty() || follower.uses.size() != 1) {
    throw InputError("'{}' cannot follow '{}': a follower has one leader, and leads no other",
                     tie.follower, tie.leader);
  }
  if (leader.shape != follower.shape || leader.dtype != follower.dtype) {
    throw InputError("'{}' is {}{}, so it cannot be tied to '{}', which is {}{}", tie.follower,
                     follower.dtype, follower.shape, tie.leader, leader.dtype, leader.shape);
  }
  leader.holding = std::min(leader.holding, follower.holding);
  leader.muon_matrices = std::min(leader.muon_matrices, follower.muon_matrices);
  leader.uses.push_back(std::exchange(follower.uses, {}).front());
  std::ranges::sort(leader.uses, {}, [](const TensorInfo::Use& use) { return use.fields(); });
}

Holding holding_of(const LayerSpec& layer, const nn::NamedTensor& named) {
  const bool is_matrix =
      named.is_parameter() && named.tensor.rank() == 2 && named.tensor.dtype() == DType::f32;
  return is_matrix && layer.holding ? layer.holding(named.name) : Holding::as_built;
}

DType held_type(const TensorInfo& info, const Weights& stored) {
  if (info.trained || info.holding == Holding::as_built) return info.dtype;
  if (info.asks_for_blocks() && info.shape.back() % quantization_block == 0) {
    return info.holding == Holding::q8 ? DType::q8 : DType::q4;
  }
  const auto found = stored.find(info.owner.name);
  const DType type = found == stored.end() ? info.dtype : found->second.dtype;
  return type == DType::f16 || type == DType::bf16 ? type : info.dtype;
}

}  // namespace

int64_t TensorInfo::held_bytes() const {
  return shape.product() / (is_quantized(held) ? quantization_block : 1) * size_of(held);
}

void narrow_frozen(Inventory& inventory, const Weights& stored) {
  for (TensorInfo& info : inventory) info.held = held_type(info, stored);
}

Inventory take_inventory(const Model& model) {
  if (model.layers.empty()) throw InputError("the model has no layers");
  Inventory all;
  Positions positions;
  std::set<std::string> layer_names;
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    const BuiltLayer layer(model, index, 0, [](const std::string&) { return true; });
    if (!layer_names.insert(layer.spec().name).second) {
      throw InputError("the model has two layers called '{}'", layer.spec().name);
    }
    for (const nn::NamedTensor& named : layer.tensors()) {
      if (!positions.emplace(named.name, all.size()).second) {
        throw InputError("the model has two tensors called '{}'", named.name);
      }
      const TensorInfo::Use use{index, named.name};
      all.push_back({.owner = use,
                     .uses = {use},
                     .shape = named.tensor.shape(),
                     .dtype = named.tensor.dtype(),
                     .is_parameter = named.is_parameter(),
                     .trained = named.is_parameter() && named.tensor.requires_grad(),
                     .holding = holding_of(layer.spec(), named),
                     .muon_matrices = optim::muon_matrices(named.tensor)});
    }
  }
  for (const Model::Tie& tie : model.ties) join(all, positions, tie);
  std::erase_if(all, [](const TensorInfo& info) { return info.uses.empty(); });
  return all;
}

}  // namespace troupe::pipeline

std::map<std::string, troupe::Shape> troupe::tensor_shapes(const Model& model) {
  std::map<std::string, Shape> shapes;
  for (const auto& info : pipeline::take_inventory(model)) shapes[info.owner.name] = info.shape;
  return shapes;
}
