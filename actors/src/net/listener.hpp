#pragma once

#include <list>

#include "net/event_loop.hpp"
#include "net/peer_identity.hpp"

namespace troupe::actors {

/// Accepts connections to a node's port, on a thread of its own. A connection stays pending here
/// until it has shown the cluster's key and an identity, so a stranger never reaches the network
/// thread.
///
/// When too many are pending, a new connection evicts an old one. So connections that are merely
/// held open keep nobody out.
class Listener {
 public:
  /// Fewer if that would take more than a quarter of the descriptors that the process may have.
  static constexpr size_t max_pending = 128;

  /// The functions are called on the listener's thread.
  struct Settings {
    TlsContext tls;
    PeerIdentity identity;
    std::chrono::milliseconds patience;
    /// Takes over a peer that wants a link. The peer still waits for this node's identity.
    std::function<void(AuthenticatedPeer)> admit;
    /// The answer to a peer that asks only for the node's status.
    std::function<std::string()> report;
  };

  Listener(Descriptor socket, Settings settings);
  ~Listener() { loop_.stop(); }

 private:
  struct Pending {
    std::chrono::steady_clock::time_point deadline;
    Descriptor silent;                    // The socket, until its first byte arrives.
    std::shared_ptr<TlsSession> session;  // Owns the socket from then on.
    std::optional<IoWatcher> watcher;
    PacketReader reader;
    bool is_authenticated = false;
    bool is_answered = false;
  };

  void accept_batch();
  void add_pending(Descriptor socket);
  void evict_one();
  void close_expired();
  bool serve(Pending& pending) const;

  Descriptor socket_;
  Settings settings_;
  EventLoop loop_;
  IoWatcher watcher_{loop_, socket_.get(), [this](IoWatcher::Ready) { accept_batch(); }};
  std::list<Pending> pending_;  // Oldest first.
};

}  // namespace troupe::actors
