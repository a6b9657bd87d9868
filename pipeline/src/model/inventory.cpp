#include "model/inventory.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "model/built_layer.hpp"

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
  leader.uses.push_back(std::exchange(follower.uses, {}).front());
  std::ranges::sort(leader.uses, {}, [](const TensorInfo::Use& use) { return use.fields(); });
}

}  // namespace

Inventory take_inventory(const Model& model) {
  if (model.layers.empty()) throw InputError("the model has no layers");
  Inventory all;
  Positions positions;
  std::set<std::string> layer_names;
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    const BuiltLayer layer(model, index, 0, false);
    if (!layer_names.insert(layer.spec().name).second) {
      throw InputError("the model has two layers called '{}'", layer.spec().name);
    }
    for (const nn::NamedTensor& named : layer.tensors()) {
      if (!positions.emplace(named.name, all.size()).second) {
        throw InputError("the model has two tensors called '{}'", named.name);
      }
      const TensorInfo::Use use{index, named.name};
      all.push_back({use,
                     {use},
                     named.tensor.shape(),
                     named.tensor.dtype(),
                     named.is_parameter(),
                     named.is_parameter() && named.tensor.requires_grad()});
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
