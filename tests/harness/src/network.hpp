#pragma once

#include <array>
#include <map>
#include <set>

#include "timeline.hpp"

namespace troupe::test {

/// Simulated links. Each keeps its order, and its two ends learn of its end at different times.
class Network {
 public:
  /// Gives a node's agent a message.
  using Deliver = std::function<void(NodeId, caf::message)>;

  Network(Timeline& timeline, Timeline::Delay latency, Timeline::Delay patience, Deliver deliver)
      : timeline_(&timeline),
        latency_(latency),
        patience_(patience),
        deliver_(std::move(deliver)) {}

  /// Throws a `NodeError` if either node is gone or isolated, or their link has been cut.
  void connect(NodeId from, NodeId to);
  void send(NodeId from, NodeId to, caf::message message);
  void watch(NodeId from, NodeId to);
  /// What has been sent still arrives.
  void disconnect(NodeId from, NodeId to, const std::string& cause);
  /// Closes all the node's links. If it `is_killed`, its last messages may be lost.
  void remove(NodeId node, bool is_killed);
  /// Nothing arrives any more, which each end notices after its patience.
  void silence(NodeId one, NodeId other);
  void isolate(NodeId node);

 private:
  /// One node's end of a link, and the messages that it sends.
  struct End {
    bool is_open = true, is_watched = false;
    rpc::Time last_arrival;
    rpc::Time cutoff = rpc::Time::max();  ///< Later arrivals are lost.
  };

  End* open_end(NodeId own, NodeId other);
  std::vector<NodeId> peers_of(NodeId node) const;
  void close_end(NodeId own, NodeId other, const std::string& cause);

  Timeline* timeline_;
  Timeline::Delay latency_, patience_;
  Deliver deliver_;
  std::map<std::pair<NodeId, NodeId>, End> ends_;
  std::set<NodeId> unreachable_;
};

}  // namespace troupe::test
