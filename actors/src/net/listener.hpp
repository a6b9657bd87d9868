#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <thread>

#include "net/peer_identity.hpp"

namespace troupe::actors {

/// Guards a node's port, on a thread of its own. It keeps each new connection until that has shown
/// the cluster's key and an identity, so a stranger reaches neither CAF nor the thread that serves
/// links.
///
/// A newcomer always gets a place, at the cost of whoever has waited longest. So connections that
/// are merely held open keep nobody out.
class Listener {
 public:
  /// Fewer if that would take more than a quarter of the descriptors that the process may have.
  static constexpr size_t max_pending = 128;

  /// Its functions are called on the listener's thread.
  struct Settings {
    TlsContext tls;
    PeerIdentity identity;
    std::chrono::milliseconds patience;
    /// Takes a member that wants a link, and owes it an identity.
    std::function<void(AuthenticatedPeer)> admit;
    /// The packet for a member that does not.
    std::function<std::string()> report;
  };

  Listener(Descriptor listener, Settings settings);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

 private:
  using Clock = std::chrono::steady_clock;

  struct Pending {
    Clock::time_point deadline;
    Descriptor silent;                    // Until its first byte, it costs no more than this.
    std::shared_ptr<TlsSession> session;  // From then on.
    PacketReader reader;
    bool is_member = false;
    bool is_answered = false;
  };

  void watch();
  void take_turn();
  void let_in();
  void make_room();
  bool serve(Pending& pending) const;

  Descriptor listener_;
  Settings settings_;
  Descriptor closing_;
  std::list<Pending> pending_;  // Oldest first.
  std::thread thread_;
};

}  // namespace troupe::actors
