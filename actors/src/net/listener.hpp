#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <thread>

#include "net/peer_identity.hpp"

namespace troupe::actors {

/// Guards a node's port, on a thread of its own. It keeps each new connection until that has shown
/// the cluster's key and a card, so a stranger reaches neither CAF nor the thread that serves
/// links.
///
/// A newcomer always gets a place, at the cost of whoever has waited longest. So connections that
/// are merely held open keep nobody out.
class Gate {
 public:
  /// Fewer if that would take more than a quarter of the descriptors that the process may have.
  static constexpr size_t most_visitors = 128;

  /// Its functions are called on the gate's thread.
  struct Keeper {
    TlsContext tls;
    Card card;
    std::chrono::milliseconds patience;
    /// Takes a member that wants a link, and owes it a card.
    std::function<void(Acquaintance)> admit;
    /// The packet for a member that does not.
    std::function<std::string()> report;
  };

  Gate(Descriptor listener, Keeper keeper);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate();

 private:
  using Clock = std::chrono::steady_clock;

  struct Visitor {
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
  bool serve(Visitor& visitor) const;

  Descriptor listener_;
  Keeper keeper_;
  Descriptor closing_;
  std::list<Visitor> visitors_;  // Oldest first.
  std::thread thread_;
};

}  // namespace troupe::actors
