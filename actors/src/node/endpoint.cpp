#include "node/endpoint.hpp"

#include <algorithm>
#include <map>

#include "link/connection.hpp"
#include "link/handshake.hpp"
#include "link/local_pipe.hpp"
#include "link/network.hpp"
#include "net/deadline.hpp"
#include "troupe/actors/active_jobs.hpp"
#include "troupe/actors/registry.hpp"

namespace troupe::actors {
namespace {

/// Asks for an empty segment in return. So each node hears from a live peer at its own pace,
/// whatever the peer's patience is.
using Ping = std::monostate;
using Control = std::variant<Hello, Welcome, Segment, Ping>;

struct Beat : LocalMessage {};

/// The network has had its turn, so the links may go on sending.
struct Turn : LocalMessage {};

// Silence is counted in this node's own heartbeats and not by the clock. So a node that was itself
// suspended, as by Ctrl-Z, does not wake to blame its peers.
constexpr int beats_of_patience = 20;

/// From a peer, by its local pipe.
struct Nearby : LocalMessage {
  ConnectionId connection = 0;
  LocalPipe::Frames frames;
};

/// The other end has closed it, or the network has.
struct Closed : LocalMessage {
  ConnectionId connection = 0;
};

/// The other end of one connection.
struct Peer {
  PeerIdentity identity;
  std::optional<Connection> connection;
  std::optional<Link> link;  // Set once the handshake is done.
  std::unique_ptr<LocalPipe> local_pipe;
  int silent_beats = 0;
  std::vector<caf::actor_addr> watchers;

  // While this node dials.
  std::shared_ptr<std::promise<NodeId>> dialler;
  SameHostChannel offered;
  ConnectionId awaited = 0;  // Another one to the same node, which may become the link.

  ConnectionId id() const { return identity.connection; }
  void transmit(const Control& control) const { connection->send(encode(control).body); }
};

class Endpoint final : public NetworkActor {
 public:
  Endpoint(caf::actor_config& config, Exchange* exchange, NodeOptions options,
           PeerIdentity identity)
      : NetworkActor(config),
        exchange_(exchange),
        options_(std::move(options)),
        identity_(std::move(identity)) {}

  const char* name() const override { return "troupe.endpoint"; }

  void on_exit() override {
    Connection::deliver_to(system(), nullptr);
    peers_.clear();
  }

  caf::behavior make_behavior() override {
    Connection::deliver_to(system(), caf::actor_cast<caf::actor>(this));
    return {
        [this](Adopt& adopt) { take_over(adopt); },
        [this](const Abandon& abandon) {
          const Peer* peer = peer_on(abandon.connection);
          if (peer != nullptr && peer->dialler) drop(abandon.connection, abandon.cause);
        },
        [this](const Closed& closed) { drop_after_last_words(closed.connection); },
        [this](const Frame& frame) { receive(frame); },
        [this](const Nearby& nearby) { receive_nearby(nearby.connection, nearby.frames); },
        [this](Post& post) {
          if (Peer* peer = linked(post.node)) peer->link->send(std::move(post.envelope));
          pump();
        },
        [this](Turn) {
          turn_is_due_ = false;
          pump();
        },
        [this](const Watch& watch) { add_watcher(watch); },
        [this](Beat) { beat(); },
    };
  }

 private:
  Peer* peer_on(ConnectionId connection) {
    const auto found = peers_.find(connection);
    return found == peers_.end() ? nullptr : &found->second;
  }

  Peer* linked(NodeId node) {
    for (auto& [id, peer] : peers_) {
      if (peer.link && peer.identity.node == node) return &peer;
    }
    return nullptr;
  }

  void receive(const Frame& frame) try {
    Peer* peer = peer_on(frame.connection);
    if (peer == nullptr) return;
    peer->silent_beats = 0;
    auto control = decode<Control>({frame.control});
    if (std::holds_alternative<Ping>(control)) {
      peer->transmit(Segment{});
    } else if (peer->link) {
      peer->link->receive(std::get<Segment>(std::move(control)), frame.payload);
      pump();
    } else if (peer->dialler) {
      conclude(*peer, std::get<Welcome>(control));
    } else {
      answer(*peer, std::get<Hello>(control));
    }
  } catch (...) {
    drop(frame.connection, fmt::format("its message could not be taken in: {}", current_error()));
  }

  void receive_nearby(ConnectionId connection, const LocalPipe::Frames& frames) {
    for (const std::string& control : frames) receive(Frame{connection, control});
  }

  /// Pauses after each large chunk, so that the peer copies it out while the next is copied in.
  void pump() {
    if (turn_is_due_) return;
    for (auto& [id, peer] : peers_) turn_is_due_ |= peer.link && peer.link->pump();
    if (!turn_is_due_) return;
    backend().post([self = caf::actor_cast<caf::actor>(this)] { caf::anon_send(self, Turn{}); });
  }

  Link::Recipient recipient_for(NodeId sender) {
    return {
        .inspect =
            [this](const Envelope& envelope) {
              actors::check_limits(envelope.parcel, options_.max_message_bytes);
              decoders().find(envelope.type).inspect(envelope.parcel);
            },
        .deliver =
            [this](const Envelope& envelope) {
              exchange_->deliver(envelope.to, envelope.type,
                                 decoders().find(envelope.type).open(envelope.parcel));
            },
        .refuse =
            [this, sender](const Envelope& envelope, const std::exception_ptr& error) {
              if (envelope.ticket == 0) std::rethrow_exception(error);
              exchange_->deliver(
                  envelope.to, "refused",
                  caf::make_message(Refused{{}, sender, envelope.type, envelope.ticket, error}));
            },
    };
  }

  // -- The handshake -----------------------------------------------------------------------------

  void take_over(Adopt& adopt) {
    const ConnectionId id = adopt.peer.identity.connection;
    const auto [place, is_new] = peers_.try_emplace(id);
    if (!is_new) return;
    Peer& peer = place->second;
    peer.identity = adopt.peer.identity;
    peer.dialler = std::move(adopt.dialler);
    try {
      // Only now, so that this node knows every connection that the dialler can speak of.
      if (!peer.dialler) write_packet(*adopt.peer.session, encode(identity_).body);
      peer.connection.emplace(system(), adopt.peer, [this, id] { send(this, Closed{{}, id}); });
      if (peer.dialler) greet(peer);
    } catch (...) {
      drop(id, current_error());
    }
    schedule_beat();
  }

  void greet(Peer& peer, ConnectionId lost = 0) {
    const Peer* held = linked(peer.identity.node);
    Hello hello{
        .names = registered_names(), .held = held == nullptr ? 0 : held->id(), .lost = lost};
    if (options_.shared_memory) peer.offered = SameHostChannel::offer(hello.memory.emplace());
    if (!peer.offered.memory) hello.memory.reset();
    peer.awaited = 0;
    peer.transmit(hello);
  }

  /// The connection that comes before any new one from that node, or 0.
  ConnectionId standing(NodeId node, const Hello& hello) {
    if (const Peer* peer = linked(node)) return peer->id();
    if (peers_.contains(hello.held)) return hello.held;  // Its welcome is on the way here.
    // If both dial at once, the call from the lower id is the one that counts.
    for (const auto& [id, peer] : peers_) {
      if (peer.dialler && peer.awaited == 0 && peer.identity.node == node && identity_.node < node)
        return id;
    }
    return 0;
  }

  void answer(Peer& peer, const Hello& hello) {
    Welcome welcome{.refusal = refusal(registered_names(), hello.names)};
    if (welcome.refusal.empty()) {
      if (hello.lost != peer.id()) drop(hello.lost, "it began a new link");
      welcome.link = standing(peer.identity.node, hello);
    }
    if (welcome.refusal.empty() && welcome.link == 0) {
      auto shared = hello.memory && options_.shared_memory ? SameHostChannel::accept(*hello.memory)
                                                           : SameHostChannel();
      welcome.link = peer.id();
      welcome.shares_memory = shared.memory != nullptr;
      establish(peer, std::move(shared));
    }
    peer.transmit(welcome);
  }

  void conclude(Peer& peer, const Welcome& welcome) {
    const Peer* chosen = peer_on(welcome.link);
    if (!welcome.refusal.empty()) {
      drop(peer.id(), welcome.refusal);
    } else if (chosen == nullptr) {
      greet(peer, welcome.link);
    } else if (chosen == &peer) {
      if (const Peer* old = linked(peer.identity.node)) drop(old->id(), "it had lost its link");
      establish(peer, welcome.shares_memory ? std::move(peer.offered) : SameHostChannel());
    } else if (chosen->link) {
      const auto dialler = std::move(peer.dialler);
      drop(peer.id(), "");
      dialler->set_value(chosen->identity.node);
    } else {
      peer.awaited = chosen->id();
    }
  }

  void establish(Peer& peer, SameHostChannel shared) {
    peer.offered = {};
    peer.local_pipe = std::move(shared.local_pipe);
    if (peer.local_pipe) {
      peer.local_pipe->listen(system(), [this, id = peer.id()](LocalPipe::Frames frames) {
        caf::anon_send(caf::actor_cast<caf::actor>(this), Nearby{{}, id, std::move(frames)});
      });
    }
    peer.link.emplace(
        shared.memory ? std::move(shared.memory) : frame_transport(),
        [&peer](Segment segment, Pieces payload) {
          std::string control = encode(Control(std::move(segment))).body;
          if (!peer.local_pipe || !peer.local_pipe->try_send(control))
            peer.connection->send(std::move(control), std::move(payload));
        },
        recipient_for(peer.identity.node));
    exchange_->node().active_jobs().meet(peer.identity.node, peer.identity.owner);
    if (peer.dialler) std::exchange(peer.dialler, nullptr)->set_value(peer.identity.node);
    settle(peer.id());
  }

  /// The fate of `connection` is known, so those that waited for it ask again.
  void settle(ConnectionId connection) {
    for (auto& [id, peer] : peers_) {
      if (peer.awaited == connection) greet(peer);
    }
  }

  // -- Losing a peer -----------------------------------------------------------------------------

  void add_watcher(const Watch& watch) {
    Peer* peer = linked(watch.node);
    if (peer == nullptr) {
      caf::anon_send(watch.watcher, NodeLost{watch.node, "there is no link to it"});
      return;
    }
    std::erase_if(peer->watchers, [&](const caf::actor_addr& other) {
      return other == watch.watcher || !caf::actor_cast<caf::actor>(other);
    });
    peer->watchers.push_back(watch.watcher.address());
  }

  void schedule_beat() {
    if (peers_.empty() || std::exchange(beat_is_due_, true)) return;
    delayed_send(this, options_.patience / beats_of_patience, Beat{});
  }

  void beat() {
    std::vector<ConnectionId> silent;
    for (auto& [id, peer] : peers_) {
      if (++peer.silent_beats > beats_of_patience) silent.push_back(id);
      if (peer.link) peer.transmit(Ping{});
    }
    for (const ConnectionId id : silent) drop(id, silence(options_.patience));
    beat_is_due_ = false;
    schedule_beat();
  }

  void drop_after_last_words(ConnectionId connection) {
    if (const Peer* peer = peer_on(connection); peer != nullptr && peer->local_pipe) {
      receive_nearby(connection, peer->local_pipe->take());
    }
    drop(connection, "its connection closed");
  }

  void drop(ConnectionId connection, const std::string& cause) {
    const auto entry = peers_.extract(connection);
    if (!entry) return;
    const Peer& peer = entry.mapped();
    if (peer.link) exchange_->node().active_jobs().part(peer.identity.node);
    if (peer.dialler) peer.dialler->set_exception(std::make_exception_ptr(NodeError(cause)));
    for (const caf::actor_addr& watcher : peer.watchers) {
      caf::anon_send(caf::actor_cast<caf::actor>(watcher), NodeLost{peer.identity.node, cause});
    }
    settle(connection);
  }

  Exchange* exchange_;
  NodeOptions options_;
  PeerIdentity identity_;
  std::map<ConnectionId, Peer> peers_;
  bool beat_is_due_ = false;
  bool turn_is_due_ = false;
};

}  // namespace

caf::actor spawn_endpoint(Exchange& exchange, const NodeOptions& options,
                          const PeerIdentity& identity) {
  return spawn_on_network<Endpoint>(exchange.system(), &exchange, options, identity);
}

}  // namespace troupe::actors
