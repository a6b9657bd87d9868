#pragma once

#include "deployment/state_map.hpp"

namespace troupe::pipeline {

/// The stores that a driver has on its nodes, and what is in them between two deployments.
class NodeStores {
 public:
  /// `settings` must outlive it.
  NodeStores(Outbox& out, const DriverSettings& settings) : out_(&out), settings_(&settings) {}

  /// Asks these nodes, those that have a store, and the driver's own node what they hold.
  void list(const std::set<NodeId>& nodes, bool wants_versions);
  void receive(const StateListed& listing);
  bool are_listed() const { return awaited_.empty(); }
  StateMap& contents() { return contents_; }
  /// Has the nodes free all that `contents` no longer has.
  void free_the_rest(const std::vector<Version>& versions);

  void lose(NodeId node);
  /// The job needs nothing more of these nodes, which lets those end that are shutting down.
  void release(const std::set<NodeId>& nodes, bool keeps_state = false);
  const std::set<NodeId>& nodes() const { return nodes_; }

 private:
  Outbox* out_;
  const DriverSettings* settings_;
  std::set<NodeId> nodes_, awaited_;
  uint64_t listing_ = 0;
  StateMap contents_;
};

}  // namespace troupe::pipeline
