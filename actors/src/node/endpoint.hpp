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

/// Hands the endpoint a connection that has been dialled or accepted.
struct AddConnection : LocalMessage {
  AuthenticatedPeer peer;
  /// Set if this node has dialled. It is given the peer's id once the two have a link.
  std::shared_ptr<std::promise<NodeId>> dialler;
};

/// Fails a connection's dialler, unless it has its link already.
struct CancelDial : LocalMessage {
  ConnectionId connection = 0;
  std::string cause;
};

struct SendEnvelope : LocalMessage {
  NodeId node = 0;
  Envelope envelope;
};

struct WatchNode : LocalMessage {
  NodeId node = 0;
  caf::actor watcher;
};

struct Disconnect : LocalMessage {
  NodeId node = 0;
  std::string cause;
};

caf::actor spawn_endpoint(Exchange& exchange, const NodeOptions& options,
                          const PeerIdentity& identity);

/// The decoder of each registered message, by its name.
Registry<detail::Decoder>& decoders();

/// Spawns and enrolls every registered service.
void start_services(Exchange& exchange);

}  // namespace troupe::actors
