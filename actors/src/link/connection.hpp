#pragma once

#include <functional>
#include <memory>

#include <caf/actor.hpp>
#include <caf/intrusive_ptr.hpp>
#include <caf/node_id.hpp>

#include "link/frame.hpp"
#include "net/peer_identity.hpp"

namespace caf::io {
class basp_broker;
}

namespace troupe::actors {

/// Has CAF's broker carry frames over a member's session, from one endpoint to the other. Call it
/// on the network's thread alone.
///
/// CAF would route by a node's identity: it hands out dead peers from its cache, mixes a stale
/// connection up with a new one, and takes two containers for one node. So its handshake is left
/// out. Each connection is a route to a node of its own, which no other connection has ever meant.
class Connection {
 public:
  /// `on_end` is called once, if the other end or the network ends it. It must not destroy this.
  Connection(caf::actor_system& system, const AuthenticatedPeer& peer,
             std::function<void()> on_end);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  /// Does not wait for the other end, which may be frozen.
  ~Connection();

  void send(std::string control, Pieces payload = {}) const;

  /// Who gets this node's frames; null for nobody.
  static void deliver_to(caf::actor_system& system, const caf::actor& endpoint);

 private:
  class Scribe;

  ConnectionId id_;
  caf::node_id route_;
  caf::actor handle_of_broker_;
  caf::io::basp_broker* broker_;
  caf::intrusive_ptr<Scribe> scribe_;
};

}  // namespace troupe::actors
