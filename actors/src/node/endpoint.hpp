#pragma once

#include <future>
#include <memory>

#include "link/link.hpp"
#include "net/peer_identity.hpp"
#include "troupe/actors/caf/exchange.hpp"
#include "troupe/actors/registry.hpp"

namespace troupe::actors {

/// The name of the actor that owns a node's links. It is the only actor that other nodes see.
inline constexpr auto endpoint_name = "endpoint";

// What the rest of the node asks of it.

/// Take over this connection.
struct Adopt : LocalMessage {
  AuthenticatedPeer peer;
  /// If this node has dialled. It is given the peer once the two have a link.
  std::shared_ptr<std::promise<NodeId>> dialler;
};

/// Fail its dialler, unless that has its answer already.
struct Abandon : LocalMessage {
  ConnectionId connection = 0;
  std::string cause;
};

struct Post : LocalMessage {
  NodeId node = 0;
  Envelope envelope;
};

struct Watch : LocalMessage {
  NodeId node = 0;
  caf::actor watcher;
};

caf::actor spawn_endpoint(Exchange& exchange, const NodeOptions& options,
                          const PeerIdentity& identity);

/// By the messages' names.
Registry<detail::Decoder>& decoders();

/// Spawns and enrolls every registered service.
void start_services(Exchange& exchange);

}  // namespace troupe::actors
