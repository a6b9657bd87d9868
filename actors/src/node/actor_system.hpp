#pragma once

#include <caf/actor_system_config.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/execution_unit.hpp>

#include "net/event_loop.hpp"

namespace troupe::actors {

/// The settings of a node's actor system, and the network thread that goes with it. CAF's own
/// networking is not loaded.
struct SystemConfig : caf::actor_system_config {
  SystemConfig();

  std::unique_ptr<EventLoop> network;
};

EventLoop& network_loop(caf::actor_system& system);

/// An actor that runs on the network thread. Each change of thread on a message's way costs as much
/// as the network does, so the actors that every message passes are of this kind. Their handlers
/// must be short.
class NetworkActor : public caf::event_based_actor, private caf::execution_unit {
 public:
  explicit NetworkActor(caf::actor_config& config);

  using event_based_actor::enqueue, event_based_actor::system;
  EventLoop& loop() const { return *loop_; }
  void enqueue(caf::mailbox_element_ptr message, caf::execution_unit* sender) override;
  /// If the actor and the network thread are idle, the calling thread runs the actor for `message`.
  /// The actor's handlers must then need no lock that the caller holds.
  void enqueue_and_run(caf::mailbox_element_ptr message);
  void launch(caf::execution_unit* parent, bool lazy, bool hide) override;

 private:
  void exec_later(caf::resumable* self) override;
  void run(size_t most_messages = 256);

  EventLoop* loop_;
};

}  // namespace troupe::actors
