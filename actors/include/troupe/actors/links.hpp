#pragma once

// Troupe's own, and not part of the compatibility promise.

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "troupe/actors/status.hpp"

namespace troupe {

/// The nodes that a node is linked to, and the traffic with each. Any thread may call it.
class Links {
 public:
  struct Counters {
    std::atomic<int64_t> sent = 0, received = 0;
  };

  /// Who runs `node`, or nothing if there is no link to it.
  std::optional<std::string> owner_of(NodeId node) const;
  bool contains(NodeId node) const { return owner_of(node).has_value(); }
  /// Of the links that have carried anything.
  std::vector<LinkTraffic> traffic() const;

  /// For the endpoint, as links begin and end.
  std::shared_ptr<Counters> add(NodeId node, std::string owner);
  void remove(NodeId node);

 private:
  struct Entry {
    std::string owner;
    std::shared_ptr<Counters> counters;
  };

  mutable std::mutex mutex_;
  std::map<NodeId, Entry> entries_;
};

}  // namespace troupe
