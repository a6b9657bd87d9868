#include "endpoint.hpp"

#include <algorithm>
#include <map>

#include "frame.hpp"
#include "handshake.hpp"
#include "network.hpp"
#include "shortcut.hpp"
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

/// From a peer, by its shortcut.
struct Nearby : LocalMessage {
  caf::actor_addr peer;
  Shortcut::Frames frames;
};

struct Peer {
  caf::actor endpoint;
  NodeId node = 0;
  std::optional<Link> link;  // Set once the handshake is done.
  std::unique_ptr<Shortcut> shortcut;
  int silent_beats = 0;
  std::vector<caf::actor_addr> watchers;

  // While this node dials.
  Neighbourhood offered;
  std::vector<std::shared_ptr<std::promise<NodeId>>> diallers;
};

class Endpoint final : public NetworkActor {
 public:
  Endpoint(caf::actor_config& config, Exchange* exchange, NodeOptions options)
      : NetworkActor(config), exchange_(exchange), options_(std::move(options)) {}

  const char* name() const override { return "troupe.endpoint"; }
  void on_exit() override { peers_.clear(); }

  caf::behavior make_behavior() override {
    set_down_handler([this](const caf::down_msg& down) {
      // Its last words may still be in the shortcut.
      if (const auto peer = peers_.find(down.source);
          peer != peers_.end() && peer->second.shortcut) {
        receive_nearby(down.source, peer->second.shortcut->take());
      }
      drop(down.source, "its connection closed");
    });
    return {
        [this](Dial& dial) { greet(dial); },
        [this](const Frame& frame) {
          receive(caf::actor_cast<caf::actor>(current_sender()), frame);
        },
        [this](const Nearby& nearby) { receive_nearby(nearby.peer, nearby.frames); },
        [this](Post& post) {
          if (Peer* peer = linked(post.node)) peer->link->send(std::move(post.letter));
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
  Peer& peer_at(const caf::actor& endpoint) {
    const auto [place, added] = peers_.try_emplace(endpoint.address());
    if (added) {
      place->second.endpoint = endpoint;
      monitor(endpoint);
      schedule_beat();
    }
    return place->second;
  }

  Peer* linked(NodeId node) {
    for (auto& [address, peer] : peers_) {
      if (peer.link && peer.node == node) return &peer;
    }
    return nullptr;
  }

  void transmit(const caf::actor& endpoint, const Control& control) {
    send(endpoint, Frame{encode(control).body});
  }

  void receive(const caf::actor& from, const Frame& frame) try {
    auto control = decode<Control>({frame.control});
    if (const auto* hello = std::get_if<Hello>(&control)) {
      answer(from, *hello);
    } else if (const auto known = peers_.find(from.address()); known != peers_.end()) {
      Peer& peer = known->second;
      peer.silent_beats = 0;
      if (const auto* welcome = std::get_if<Welcome>(&control)) {
        conclude(peer, *welcome);
      } else if (std::holds_alternative<Ping>(control)) {
        transmit(from, Segment{});
      } else if (peer.link) {
        peer.link->receive(std::get<Segment>(std::move(control)), frame.payload);
        pump();
      }
    }
  } catch (...) {
    hang_up(from.address(), fmt::format("its message could not be taken in: {}", current_error()));
  }

  void receive_nearby(const caf::actor_addr& address, const Shortcut::Frames& frames) {
    for (const std::string& control : frames) {
      if (const auto peer = peers_.find(address); peer != peers_.end()) {
        receive(caf::actor(peer->second.endpoint), Frame{control});
      }
    }
  }

  /// Pauses after each large chunk, so that the peer copies it out while the next is copied in.
  void pump() {
    if (turn_is_due_) return;
    for (auto& [address, peer] : peers_) turn_is_due_ |= peer.link && peer.link->pump();
    if (!turn_is_due_) return;
    backend().post([self = caf::actor_cast<caf::actor>(this)] { caf::anon_send(self, Turn{}); });
  }

  Link::Recipient recipient_for(NodeId sender) {
    return {
        .inspect =
            [this](const Letter& letter) {
              actors::check_limits(letter.parcel, options_.max_message_bytes);
              decoders().find(letter.type).inspect(letter.parcel);
            },
        .deliver =
            [this](const Letter& letter) {
              exchange_->deliver(letter.to, letter.type,
                                 decoders().find(letter.type).open(letter.parcel));
            },
        .refuse =
            [this, sender](const Letter& letter, const std::exception_ptr& error) {
              if (letter.ticket == 0) std::rethrow_exception(error);
              exchange_->deliver(
                  letter.to, "refused",
                  caf::make_message(Refused{{}, sender, letter.type, letter.ticket, error}));
            },
    };
  }

  // -- The handshake -----------------------------------------------------------------------------

  void greet(const Dial& dial) {
    Peer& peer = peer_at(dial.peer);
    if (peer.link) {
      dial.answer->set_value(peer.node);
      return;
    }
    peer.diallers.push_back(dial.answer);
    if (peer.diallers.size() > 1) return;
    Hello hello{.node = exchange_->id(), .names = registered_names()};
    if (options_.shared_memory) peer.offered = Neighbourhood::offer(hello.memory.emplace());
    if (!peer.offered.memory) hello.memory.reset();
    transmit(peer.endpoint, hello);
  }

  void answer(const caf::actor& from, const Hello& hello) {
    Welcome welcome{.node = exchange_->id(), .refusal = refusal(hello, registered_names())};
    if (welcome.refusal.empty()) {
      if (peer_at(from).link) drop(from.address(), "it began a new link");
      Peer& peer = peer_at(from);
      // If both dial at once, the hello from the lower id is the one that counts.
      if (!peer.diallers.empty() && exchange_->id() < hello.node) return;
      auto shared = hello.memory && options_.shared_memory ? Neighbourhood::accept(*hello.memory)
                                                           : Neighbourhood();
      welcome.shares_memory = shared.memory != nullptr;
      establish(peer, hello.node, std::move(shared));
    }
    transmit(from, welcome);
  }

  void conclude(Peer& peer, const Welcome& welcome) {
    if (!welcome.refusal.empty()) {
      hang_up(peer.endpoint.address(), welcome.refusal);
    } else if (!peer.link) {
      establish(peer, welcome.node,
                welcome.shares_memory ? std::move(peer.offered) : Neighbourhood());
    }
  }

  void establish(Peer& peer, NodeId node, Neighbourhood shared) {
    peer.node = node;
    peer.offered = {};
    peer.shortcut = std::move(shared.shortcut);
    if (peer.shortcut) {
      peer.shortcut->listen(
          system(), [this, from = peer.endpoint.address()](Shortcut::Frames frames) {
            caf::anon_send(caf::actor_cast<caf::actor>(this), Nearby{{}, from, std::move(frames)});
          });
    }
    peer.link.emplace(
        shared.memory ? std::move(shared.memory) : frame_transport(),
        [this, &peer](Segment segment, Pieces payload) {
          Frame frame{encode(Control(std::move(segment))).body, std::move(payload)};
          if (!peer.shortcut || !peer.shortcut->try_send(frame.control))
            send(peer.endpoint, std::move(frame));
        },
        recipient_for(node));
    for (const auto& dialler : std::exchange(peer.diallers, {})) dialler->set_value(node);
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
    std::vector<caf::actor_addr> silent;
    for (auto& [address, peer] : peers_) {
      if (++peer.silent_beats > beats_of_patience) silent.push_back(address);
      if (peer.link) transmit(peer.endpoint, Ping{});
    }
    for (const caf::actor_addr& address : silent) hang_up(address, silence(options_.patience));
    beat_is_due_ = false;
    schedule_beat();
  }

  void hang_up(const caf::actor_addr& address, const std::string& cause) {
    drop(address, cause);
    if (address) disconnect(system(), address.node());
  }

  void drop(const caf::actor_addr& address, const std::string& cause) {
    const auto entry = peers_.extract(address);
    if (!entry) return;
    const Peer& peer = entry.mapped();
    demonitor(peer.endpoint);
    for (const auto& dialler : peer.diallers) {
      dialler->set_exception(std::make_exception_ptr(NodeError(cause)));
    }
    for (const caf::actor_addr& watcher : peer.watchers) {
      caf::anon_send(caf::actor_cast<caf::actor>(watcher), NodeLost{peer.node, cause});
    }
  }

  Exchange* exchange_;
  NodeOptions options_;
  std::map<caf::actor_addr, Peer> peers_;
  bool beat_is_due_ = false;
  bool turn_is_due_ = false;
};

}  // namespace

caf::actor spawn_endpoint(Exchange& exchange, const NodeOptions& options) {
  return spawn_on_network<Endpoint>(exchange.system(), &exchange, options);
}

}  // namespace troupe::actors
