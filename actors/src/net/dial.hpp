#pragma once

// The dialler's side of a new connection. These block the calling thread, and involve no other.
// They throw an `Error` that gives only the cause, and then nothing is left of the attempt.

#include "net/deadline.hpp"
#include "net/peer_identity.hpp"

namespace troupe::actors {

/// Connects, authenticates and exchanges identities.
AuthenticatedPeer dial(const TlsContext& tls, const HostPort& address, const PeerIdentity& own,
                       const Deadline& deadline);

std::string await_packet(TlsSession& session, const Deadline& deadline);

}  // namespace troupe::actors
