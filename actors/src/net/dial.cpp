#include "net/dial.hpp"

#include <poll.h>

#include "net/socket.hpp"

namespace troupe::actors {
namespace {

void await_more(TlsSession& session, const Deadline& deadline, const char* if_closed) {
  deadline.await(session.socket(), session.has_unsent() ? POLLIN | POLLOUT : POLLIN);
  session.send();
  if (!session.receive()) throw Error(if_closed);
}

}  // namespace

AuthenticatedPeer dial(const TlsContext& tls, const HostPort& address, const PeerIdentity& own,
                       const Deadline& deadline) {
  auto session = std::make_shared<TlsSession>(tls, connected_socket(address, deadline),
                                              TlsSession::Role::client);
  while (!session->handshake()) {
    await_more(*session, deadline,
               "it hung up unasked, so it is not a node, or is ending or flooded");
  }
  write_packet(*session, encode(own).body);
  session->send();
  auto identity = decode<PeerIdentity>({await_packet(*session, deadline)});
  identity.connection = own.connection;
  return {std::move(session), std::move(identity)};
}

std::string await_packet(TlsSession& session, const Deadline& deadline) {
  for (PacketReader reader;; await_more(session, deadline, "its connection closed")) {
    if (auto body = reader.take(session)) return *std::move(body);
  }
}

}  // namespace troupe::actors
