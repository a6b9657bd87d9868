#include "model/wiring.hpp"

#include <fmt/ranges.h>

namespace troupe::pipeline {

Wiring::Wiring(const Model& model) : layers_(static_cast<int>(model.layers.size())) {
  struct Ends {
    std::vector<int> stashes, pops;
  };
  std::map<std::string, Ends> declared;
  for (int layer = 0; layer < layers_; ++layer) {
    const Skips& skips = model.layers[layer].skips;
    for (const std::string& name : skips.stashes) declared[name].stashes.push_back(layer);
    for (const std::string& name : skips.pops) declared[name].pops.push_back(layer);
  }

  const auto names = [&](const std::vector<int>& layers) {
    std::string list;
    for (const int layer : layers) list += (list.empty() ? "" : " and ") + model.layers[layer].name;
    return list.empty() ? "no layer" : list;
  };
  std::vector<std::string> faults;
  for (const auto& [name, ends] : declared) {
    if (ends.stashes.size() == 1 && ends.pops.size() == 1 && ends.stashes[0] < ends.pops[0]) {
      skips_.push_back({ends.stashes[0], ends.pops[0], name});
    } else {
      faults.push_back(fmt::format("'{}' is stashed by {}, and popped by {}", name,
                                   names(ends.stashes), names(ends.pops)));
    }
  }
  if (!faults.empty()) {
    throw InputError("each skip needs one stash and then one pop, but {}", fmt::join(faults, "; "));
  }
}

std::map<WireId, Wiring::Wire> Wiring::wires(bool with_loss) const {
  std::map<WireId, Wire> all;
  const int last = with_loss ? layers_ : layers_ - 1;
  for (int layer = 0; layer <= last; ++layer)
    all[into(layer)] = {layer == 0 ? driver : layer - 1, layer};
  all[into(last + 1)] = {last, driver};
  if (with_loss) all[target()] = {driver, loss_layer()};
  for (WireId id = target(); const Wire& skip : skips_) all[++id] = skip;
  return all;
}

}  // namespace troupe::pipeline
