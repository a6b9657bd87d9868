#include "node/endpoint.hpp"

#include <algorithm>
#include <map>

#include "link/connection.hpp"
#include "link/handshake.hpp"
#include "link/local_pipe.hpp"
#include "net/deadline.hpp"
#include "node/actor_system.hpp"
#include "troupe/actors/active_jobs.hpp"

namespace troupe::actors {
namespace {

using Control = std::variant<Hello, Welcome, Segment>;

// A peer is lost after this many checks in a row at which no byte had come from it. Counting checks
// and not time keeps a node that was itself suspended, as by Ctrl-Z, from blaming its peers.
//
// Each node sends heartbeats unasked, as often as its peer checks. A ping would have to wait behind
// the tensors that its sender has queued, which on a slow link takes longer than the patience.
constexpr int checks_per_patience = 20;

struct ConnectionEvent : LocalMessage {
  ConnectionId connection = 0;
};

struct FrameArrived : ConnectionEvent {
  Frame frame;
};

struct ConnectionClosed : ConnectionEvent {
  std::string cause;
};

struct CheckSilence : ConnectionEvent {};
struct SendHeartbeat : ConnectionEvent {};

/// The sockets have had their turn, so the links may go on sending.
struct ResumeSending : LocalMessage {};

/// The other end of one connection.
struct Peer {
  PeerIdentity identity;
  std::optional<Connection> connection;
  std::optional<Link> link;  // Set once the handshake is done.
  std::shared_ptr<Links::Counters> traffic;
  std::unique_ptr<LocalPipe> local_pipe;
  int silent_checks = 0;
  std::chrono::milliseconds heartbeat_interval{};
  std::vector<caf::actor_addr> watchers;

  // While this node dials.
  std::shared_ptr<std::promise<NodeId>> dialler;
  SameHostChannel offered;
  ConnectionId awaited = 0;  // Another connection to the same node, which may become the link.

  ConnectionId id() const { return identity.connection; }
  void transmit(const Control& control) { connection->send(encode(control).body); }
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
    by_node_.clear();
    peers_.clear();
  }

  caf::behavior make_behavior() override {
    return {
        [this](AddConnection& added) { add_connection(added); },
        [this](const CancelDial& cancel) {
          const Peer* peer = peer_on(cancel.connection);
          if (peer != nullptr && peer->dialler) drop(cancel.connection, cancel.cause);
        },
        [this](const ConnectionClosed& closed) { drain_and_drop(closed.connection, closed.cause); },
        [this](FrameArrived& arrived) { receive(arrived.connection, std::move(arrived.frame)); },
        [this](SendEnvelope& sent) {
          if (Peer* peer = linked(sent.node)) peer->link->send(std::move(sent.envelope));
          pump();
        },
        [this](ResumeSending) {
          is_paused_ = false;
          pump();
        },
        [this](const WatchNode& watch) { add_watcher(watch); },
        [this](const Disconnect& order) {
          if (const Peer* peer = linked(order.node)) drop(peer->id(), order.cause);
        },
        [this](const CheckSilence& check) { check_silence(check.connection); },
        [this](const SendHeartbeat& due) { send_heartbeat(due.connection); },
    };
  }

 private:
  Peer* peer_on(ConnectionId connection) {
    const auto found = peers_.find(connection);
    return found == peers_.end() ? nullptr : &found->second;
  }

  Peer* linked(NodeId node) {
    const auto found = by_node_.find(node);
    return found == by_node_.end() ? nullptr : found->second;
  }

  /// For the loop's callbacks, which run outside this actor's handlers.
  void tell_self(auto message) {
    caf::anon_send(caf::actor_cast<caf::actor>(this), std::move(message));
  }

  void receive(ConnectionId id, Frame frame) try {
    Peer* peer = peer_on(id);
    if (peer == nullptr) return;
    peer->silent_checks = 0;
    const int64_t control_bytes = std::ssize(frame.control);
    auto control = decode<Control>({std::move(frame.control)});
    if (peer->link) {
      auto& segment = std::get<Segment>(control);
      if (segment.chunk) peer->traffic->received += control_bytes + segment.chunk->bytes;
      peer->link->receive(std::move(segment), frame.payload);
      pump();
    } else if (peer->dialler) {
      take_welcome(*peer, std::get<Welcome>(control));
    } else {
      take_hello(*peer, std::get<Hello>(control));
    }
  } catch (...) {
    drop(id, fmt::format("its message could not be taken in: {}", current_error()));
  }

  /// Pauses after each large chunk, so that the peer copies it out while the next is copied in.
  void pump() {
    if (is_paused_) return;
    for (auto& [id, peer] : peers_) is_paused_ |= peer.link && peer.link->pump();
    if (!is_paused_) return;
    loop().post(
        [self = address()] { caf::anon_send(caf::actor_cast<caf::actor>(self), ResumeSending{}); });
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

  void add_connection(AddConnection& added) {
    const ConnectionId id = added.peer.identity.connection;
    const auto [place, is_new] = peers_.try_emplace(id);
    if (!is_new) return;
    Peer& peer = place->second;
    peer.identity = added.peer.identity;
    peer.dialler = std::move(added.dialler);
    try {
      // Sent only now, so that this node knows every connection that the dialler's hello can name.
      if (!peer.dialler) write_packet(*added.peer.session, encode(identity_).body);
      peer.connection.emplace(
          loop(), added.peer.session,
          [this, id](Frame frame) { tell_self(FrameArrived{{{}, id}, std::move(frame)}); },
          [this, id](std::string cause) {
            tell_self(ConnectionClosed{{{}, id}, std::move(cause)});
          });
      if (peer.dialler) send_hello(peer);
    } catch (...) {
      drop(id, current_error());
    }
    check_silence(id);
  }

  void send_hello(Peer& peer, ConnectionId lost = 0) {
    const Peer* held = linked(peer.identity.node);
    Hello hello{.names = registered_names(),
                .held = held == nullptr ? 0 : held->id(),
                .lost = lost,
                .heartbeat_ms = check_interval().count()};
    if (options_.shared_memory) peer.offered = SameHostChannel::offer(hello.memory.emplace());
    if (!peer.offered.memory) hello.memory.reset();
    peer.awaited = 0;
    peer.transmit(hello);
  }

  /// The connection that takes precedence over a new one from `node`, or 0.
  ConnectionId preferred_connection(NodeId node, const Hello& hello) {
    if (const Peer* peer = linked(node)) return peer->id();
    if (peers_.contains(hello.held)) return hello.held;  // Its welcome is on the way here.
    // If both dial at once, the connection from the lower id wins.
    for (const auto& [id, peer] : peers_) {
      if (peer.dialler && peer.awaited == 0 && peer.identity.node == node && identity_.node < node)
        return id;
    }
    return 0;
  }

  void take_hello(Peer& peer, const Hello& hello) {
    Welcome welcome{.refusal = program_mismatch(registered_names(), hello.names),
                    .heartbeat_ms = check_interval().count()};
    if (welcome.refusal.empty()) {
      if (hello.lost != peer.id()) drop(hello.lost, "it began a new link");
      welcome.link = preferred_connection(peer.identity.node, hello);
    }
    if (welcome.refusal.empty() && welcome.link == 0) {
      auto shared = hello.memory && options_.shared_memory ? SameHostChannel::accept(*hello.memory)
                                                           : SameHostChannel();
      welcome.link = peer.id();
      welcome.shares_memory = shared.memory != nullptr;
      establish(peer, std::move(shared), hello.heartbeat_ms);
    }
    peer.transmit(welcome);
  }

  void take_welcome(Peer& peer, const Welcome& welcome) {
    const Peer* chosen = peer_on(welcome.link);
    if (!welcome.refusal.empty()) {
      drop(peer.id(), welcome.refusal);
    } else if (chosen == nullptr) {
      send_hello(peer, welcome.link);
    } else if (chosen == &peer) {
      if (const Peer* old = linked(peer.identity.node)) drop(old->id(), "it had lost its link");
      establish(peer, welcome.shares_memory ? std::move(peer.offered) : SameHostChannel(),
                welcome.heartbeat_ms);
    } else if (chosen->link) {
      const auto dialler = std::move(peer.dialler);
      drop(peer.id(), "");
      dialler->set_value(chosen->identity.node);
    } else {
      peer.awaited = chosen->id();
    }
  }

  void establish(Peer& peer, SameHostChannel shared, int64_t heartbeat_ms) {
    peer.heartbeat_interval = std::chrono::milliseconds(heartbeat_ms);
    delayed_send(this, peer.heartbeat_interval, SendHeartbeat{{{}, peer.id()}});
    peer.offered = {};
    peer.local_pipe = std::move(shared.local_pipe);
    if (peer.local_pipe) {
      peer.local_pipe->listen(loop(), [this, id = peer.id()](std::string control) {
        tell_self(FrameArrived{{{}, id}, {std::move(control)}});
      });
    }
    peer.link.emplace(
        shared.memory ? std::move(shared.memory) : frame_transport(),
        [&peer](Segment segment, const Pieces& payload) {
          const std::optional<Chunk> chunk = segment.chunk;
          const std::string control = encode(Control(std::move(segment))).body;
          if (chunk) peer.traffic->sent += std::ssize(control) + chunk->bytes;
          if (!peer.local_pipe || !peer.local_pipe->try_send(control))
            peer.connection->send(control, payload);
        },
        recipient_for(peer.identity.node));
    peer.traffic = exchange_->node().links().add(peer.identity.node, peer.identity.owner);
    by_node_[peer.identity.node] = &peer;
    if (peer.dialler) std::exchange(peer.dialler, nullptr)->set_value(peer.identity.node);
    retry_waiting_for(peer.id());
  }

  /// `connection` has become a link or has ended, so the dials that waited for it say hello again.
  void retry_waiting_for(ConnectionId connection) {
    for (auto& [id, peer] : peers_) {
      if (peer.awaited == connection) send_hello(peer);
    }
  }

  // -- Losing a peer -----------------------------------------------------------------------------

  void add_watcher(const WatchNode& watch) {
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

  std::chrono::milliseconds check_interval() const {
    return std::max(options_.patience / checks_per_patience, std::chrono::milliseconds(1));
  }

  void check_silence(ConnectionId id) {
    Peer* peer = peer_on(id);
    if (peer == nullptr) return;
    if (peer->connection->take_activity()) peer->silent_checks = 0;
    if (++peer->silent_checks > checks_per_patience) {
      drop(id, timeout_cause(options_.patience));
    } else {
      delayed_send(this, check_interval(), CheckSilence{{{}, id}});
    }
  }

  void send_heartbeat(ConnectionId id) {
    if (Peer* peer = peer_on(id)) {
      peer->transmit(Segment{});
      delayed_send(this, peer->heartbeat_interval, SendHeartbeat{{{}, id}});
    }
  }

  /// The peer's last messages may still lie in the local pipe when its socket closes.
  void drain_and_drop(ConnectionId id, const std::string& cause) {
    Peer* peer = peer_on(id);
    // Moved out first, since a bad frame drops the peer.
    if (const auto pipe = peer == nullptr ? nullptr : std::move(peer->local_pipe)) {
      pipe->drain([&](std::string control) { receive(id, {std::move(control)}); });
    }
    drop(id, cause);
  }

  void drop(ConnectionId connection, const std::string& cause) {
    const auto entry = peers_.extract(connection);
    if (!entry) return;
    const Peer& peer = entry.mapped();
    if (peer.link) {
      by_node_.erase(peer.identity.node);
      exchange_->node().links().remove(peer.identity.node);
      exchange_->node().active_jobs().end_all_of(peer.identity.node);
    }
    if (peer.dialler) peer.dialler->set_exception(std::make_exception_ptr(NodeError(cause)));
    for (const caf::actor_addr& watcher : peer.watchers) {
      caf::anon_send(caf::actor_cast<caf::actor>(watcher), NodeLost{peer.identity.node, cause});
    }
    retry_waiting_for(connection);
  }

  Exchange* exchange_;
  NodeOptions options_;
  PeerIdentity identity_;
  std::map<ConnectionId, Peer> peers_;
  std::map<NodeId, Peer*> by_node_;  // Those that have a link.
  bool is_paused_ = false;
};

}  // namespace

caf::actor spawn_endpoint(Exchange& exchange, const NodeOptions& options,
                          const PeerIdentity& identity) {
  return exchange.system().spawn<Endpoint>(&exchange, options, identity);
}

}  // namespace troupe::actors
