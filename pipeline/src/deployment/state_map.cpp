#include "deployment/state_map.hpp"

#include <algorithm>

namespace troupe::pipeline {

void StateMap::add(const StateListed& listing) {
  for (const StateKey& key : listing.in_memory) add(key, {listing.node});
  for (const StateKey& key : listing.cached) add(key, {listing.node, true});
  for (const Version& version : listing.versions) versions_[version.id] = version;
}

void StateMap::add(const StateKey& key, Holder holder) {
  if (!find(key, holder.node)) holders_[key].push_back(holder);
}

void StateMap::remove(const StateKey& key, NodeId node) {
  std::erase_if(holders_[key], [&](const Holder& holder) { return holder.node == node; });
}

void StateMap::remove(NodeId node) {
  for (const auto& [key, holders] : holders_) remove(key, node);
}

void StateMap::retain(const std::vector<Version>& versions) {
  for (auto& [key, holders] : holders_) {
    const auto has_it = [&key = key](const Version& version) { return version.has(key); };
    if (std::ranges::any_of(versions, has_it)) continue;
    std::erase_if(holders, [](const Holder& holder) { return !holder.is_cached; });
  }
}

const std::vector<StateMap::Holder>& StateMap::holders(const StateKey& key) const {
  static const std::vector<Holder> none;
  const auto found = holders_.find(key);
  return found == holders_.end() ? none : found->second;
}

std::optional<StateMap::Holder> StateMap::find(const StateKey& key, NodeId node) const {
  const std::vector<Holder>& all = holders(key);
  const auto found = std::ranges::find(all, node, &Holder::node);
  return found == all.end() ? std::nullopt : std::optional(*found);
}

std::map<NodeId, std::vector<StateKey>> StateMap::in_memory() const {
  std::map<NodeId, std::vector<StateKey>> keys;
  for (const auto& [key, holders] : holders_) {
    for (const Holder& holder : holders) {
      if (!holder.is_cached) keys[holder.node].push_back(key);
    }
  }
  return keys;
}

bool StateMap::has_all_of(const Version& version, const DriverSettings& settings) const {
  for (int tensor = 0; tensor < std::ssize(version.origins); ++tensor) {
    const StateKey key = version.key(tensor);
    if (!settings.can_remake(key) && holders(key).empty()) return false;
  }
  return true;
}

}  // namespace troupe::pipeline
