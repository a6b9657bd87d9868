#include "driver/node_stores.hpp"

namespace troupe::pipeline {

void NodeStores::list(const std::set<NodeId>& nodes, bool wants_versions) {
  nodes_.insert(nodes.begin(), nodes.end());
  nodes_.insert(out_->self.node);
  awaited_ = nodes_;
  contents_ = {};
  listing_ = out_->new_id();
  for (const NodeId node : nodes_) {
    ListState request{.driver = out_->self, .id = listing_, .run = settings_->run};
    // The driver has the source itself, so a cache on its machine would only be in the way.
    if (node != out_->self.node) request.cacheable = settings_->cacheable;
    request.wants_versions = wants_versions;
    out_->send({node, host_name}, std::move(request));
  }
}

void NodeStores::receive(const StateListed& listing) {
  if (listing.id == listing_ && awaited_.erase(listing.node) > 0) contents_.add(listing);
}

void NodeStores::free_the_rest(const std::vector<Version>& versions) {
  std::map<NodeId, std::vector<StateKey>> kept = contents_.in_memory();
  RetainState request{settings_->run, out_->new_id()};
  for (const Version& version : versions) request.versions.push_back(version.id);
  for (const NodeId node : nodes_) {
    request.keys = std::move(kept[node]);
    out_->send({node, keeper_name}, request);
  }
}

void NodeStores::lose(NodeId node) {
  nodes_.erase(node);
  awaited_.erase(node);
  contents_.remove(node);
}

void NodeStores::release(const std::set<NodeId>& nodes, bool keeps_state) {
  for (const NodeId node : std::set(nodes)) {
    out_->send({node, host_name}, ReleaseState{out_->self, settings_->run, keeps_state});
    nodes_.erase(node);
  }
}

}  // namespace troupe::pipeline
