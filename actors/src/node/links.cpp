#include "troupe/actors/links.hpp"

namespace troupe {

std::optional<std::string> Links::owner_of(NodeId node) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(node);
  return found == entries_.end() ? std::nullopt : std::optional(found->second.owner);
}

std::vector<LinkTraffic> Links::traffic() const {
  const std::scoped_lock lock(mutex_);
  std::vector<LinkTraffic> all;
  for (const auto& [node, entry] : entries_) {
    const LinkTraffic link{node, entry.owner, entry.counters->sent, entry.counters->received};
    if (link.sent + link.received > 0) all.push_back(link);
  }
  return all;
}

std::shared_ptr<Links::Counters> Links::add(NodeId node, std::string owner) {
  const std::scoped_lock lock(mutex_);
  return (entries_[node] = {std::move(owner), std::make_shared<Counters>()}).counters;
}

void Links::remove(NodeId node) {
  const std::scoped_lock lock(mutex_);
  entries_.erase(node);
}

}  // namespace troupe
