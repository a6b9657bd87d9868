#pragma once

#include <map>
#include <set>

#include "events/settings.hpp"

namespace troupe::pipeline {

/// Which nodes have which of a run's tensors, in their stores or in their caches.
class StateMap {
 public:
  struct Holder {
    NodeId node = 0;
    bool is_cached = false;  ///< It has the tensor only on its disk.
  };

  void add(const StateListed& listing);
  void add(const StateKey& key, Holder holder);
  void remove(const StateKey& key, NodeId node);
  void remove(NodeId node);
  /// Keeps what is cached, and of what is in memory only the tensors of these versions.
  void retain(const std::vector<Version>& versions);

  const std::vector<Holder>& holders(const StateKey& key) const;
  std::optional<Holder> find(const StateKey& key, NodeId node) const;
  /// What each node has in memory.
  std::map<NodeId, std::vector<StateKey>> in_memory() const;
  /// Whether the nodes have all of `version` that the driver cannot make again.
  bool has_all_of(const Version& version, const DriverSettings& settings) const;
  /// Those that the nodes have named, by id.
  const std::map<uint64_t, Version>& versions() const { return versions_; }

 private:
  std::map<StateKey, std::vector<Holder>> holders_;
  std::map<uint64_t, Version> versions_;
};

}  // namespace troupe::pipeline
