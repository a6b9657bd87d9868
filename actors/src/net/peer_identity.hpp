#pragma once

// What the two ends of a connection say once TLS has shown that both belong to one cluster, and
// before CAF hears of it. The dialler shows its identity first.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "net/tls.hpp"
#include "troupe/actors/address.hpp"

namespace troupe::actors {

/// Raise this with any change to what nodes send each other. `PeerIdentity` itself must keep its
/// form, so that any two versions can tell that they differ.
inline constexpr int protocol_version = 4;

/// Random, and the same at both ends. No connection has 0.
using ConnectionId = uint64_t;

struct PeerIdentity {
  int protocol = protocol_version;
  std::string version;
  NodeId node = 0;
  std::string owner;            ///< "ada@lab3 (process 4242)"
  ConnectionId connection = 0;  ///< A dialler that gives none asks only for the node's status.

  TROUPE_FIELDS(protocol, version, node, owner, connection)
};

/// This process's.
PeerIdentity own_identity(NodeId node);

/// Why this program cannot talk to the node that showed `identity`, in words for the dialler; or
/// empty.
std::string refusal(const PeerIdentity& identity);

/// A connection, and who is at its other end.
struct AuthenticatedPeer {
  std::shared_ptr<TlsSession> session;
  PeerIdentity identity;
};

/// Sends `body` after its length.
void write_packet(TlsSession& session, const std::string& body);

/// Reads one such packet, and no byte beyond it.
class PacketReader {
 public:
  /// Its body, once all has been received.
  std::optional<std::string> take(TlsSession& session);

 private:
  std::string text_ = std::string(sizeof(uint32_t), '\0');
  size_t filled_ = 0;
  bool has_length_ = false;
};

}  // namespace troupe::actors
