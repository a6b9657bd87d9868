#pragma once

// The first thing that each end of a connection sends, once TLS has shown that both belong to one
// cluster. The dialler sends its identity first.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "net/tls.hpp"
#include "troupe/actors/address.hpp"

namespace troupe::actors {

/// Raise this with any change to what nodes send each other. `PeerIdentity` itself must keep its
/// form, so that any two versions can tell that they differ.
inline constexpr int protocol_version = 10;

/// The same at both ends of a connection.
using ConnectionId = uint64_t;

/// A new `NodeId` or `ConnectionId`. It is never 0.
uint64_t random_id();

struct PeerIdentity {
  int protocol = protocol_version;
  std::string version;
  NodeId node = 0;
  std::string owner;            ///< "ada@lab3 (process 4242)"
  ConnectionId connection = 0;  ///< A dialler that gives none asks only for the node's status.

  TROUPE_FIELDS(protocol, version, node, owner, connection)
};

/// The identity of `node`, which runs in this process.
PeerIdentity own_identity(NodeId node);

/// Why this program cannot talk to the node that sent `identity`, or empty if it can.
std::string protocol_mismatch(const PeerIdentity& identity);

/// How a node that has registered `names` differs from its dialler, or empty if it does not.
std::string program_mismatch(const std::vector<std::string>& names,
                             const std::vector<std::string>& diallers);

/// A connection, and who is at its other end.
struct AuthenticatedPeer {
  std::shared_ptr<TlsSession> session;
  PeerIdentity identity;
};

/// Queues a packet: the length of `body`, and then `body`.
void write_packet(TlsSession& session, const std::string& body);

/// Reads packets one at a time, and no byte beyond the last.
class PacketReader {
 public:
  /// The next packet's body, once all of it has been received.
  std::optional<std::string> take(TlsSession& session, uint32_t max_bytes = 1 << 20);

 private:
  uint32_t length_ = 0;
  std::optional<std::string> body_;  // Set once the length is known.
  size_t filled_ = 0;
};

}  // namespace troupe::actors
