#pragma once

// Troupe's own, and not part of the compatibility promise.
//
// Within a node a message is an ordinary CAF message, and its tensors pass by reference. Between
// nodes the endpoints encode it, move its tensors and deliver it as the same struct.
// Either way, a sent tensor must not be changed afterwards.

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include <caf/actor.hpp>
#include <caf/actor_system.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/send.hpp>

#include "troupe/actors/caf/message.hpp"
#include "troupe/actors/node.hpp"

namespace troupe {

/// What `Exchange::watch` sends.
struct NodeLost {
  NodeId node = 0;
  std::string cause;

  TROUPE_MESSAGE("node.lost", node, cause)
};

/// Sent again and again to the actor of each active job, once a signal has asked its node to end.
/// The node stays until those jobs have ended.
struct NodeLeaving {
  NodeId node = 0;

  TROUPE_MESSAGE("node.leaving", node)
};

/// Comes in place of a message that had a ticket, and was malformed or past a limit.
struct Refused : LocalMessage {
  NodeId sender = 0;
  std::string type;
  uint64_t ticket = 0;
  std::exception_ptr error;
};

/// A node's actors by name, and the way to any other node's. Any thread may call it.
class Exchange {
 public:
  Exchange(Node& node, caf::actor_system& system);

  Node& node() const { return *node_; }
  NodeId id() const { return id_; }
  caf::actor_system& system() const { return *system_; }

  /// Makes `actor` reachable as `name` until it quits. It is told to exit when the node ends.
  Address enroll(const std::string& name, const caf::actor& actor);
  /// Null if no live actor of this node has that name.
  caf::actor find(const std::string& name) const;
  /// All of them.
  std::map<std::string, caf::actor> enrolled() const;

  /// Never blocks. Messages from one sender to one node arrive in order. One for a missing actor or
  /// an unlinked node is dropped, so whoever waits for an answer must `watch` the node.
  ///
  /// If the other node refuses the message, it ends the link, so that nobody waits in vain. With a
  /// `ticket` other than 0 it tells the actor with a `Refused` instead.
  template <Message T>
  void send(const Address& to, T message, uint64_t ticket = 0) {
    if (to.node != id_) {
      post(to, T::message_name, encode(message), ticket);
    } else {
      deliver(to.name, T::message_name, caf::make_message(std::move(message)));
    }
  }

  /// Sends `watcher` one `NodeLost` when the link to `node` ends, or at once if there is none.
  void watch(NodeId node, const caf::actor& watcher) const;

  /// Ends the link to `node`, if there is one.
  void disconnect(NodeId node, std::string cause) const;

  /// For tests that watch or reorder messages. From now on, each message for an actor of this node
  /// goes to `interceptor`, and arrives when that calls `deliver`, from any thread. Null ends this.
  using Interceptor = std::function<void(std::string_view type, std::function<void()> deliver)>;
  void intercept(Interceptor interceptor);

  /// The two halves of `send`: to an actor of this node, and to one of another.
  void deliver(const std::string& name, std::string_view type, caf::message message) const;
  void post(const Address& to, std::string_view type, Parcel parcel, uint64_t ticket) const;

 private:
  friend class Node;

  void end_actors();

  Node* node_;
  caf::actor_system* system_;
  NodeId id_;
  mutable std::mutex mutex_;
  std::map<std::string, caf::actor> actors_;
  Interceptor interceptor_;
  bool ending_ = false;
};

/// Every node spawns this actor when it starts, and enrolls it as `name`. Register it before that.
void register_service(const std::string& name, std::function<caf::actor(Exchange&)> spawn);

}  // namespace troupe
