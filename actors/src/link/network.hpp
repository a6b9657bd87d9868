#pragma once

#include <caf/actor.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/io/broker.hpp>
#include <caf/io/middleman.hpp>

namespace troupe::actors {

/// The settings of a node's actor system. It opens no port of its own: see `Listener` and
/// `Connection`.
class SystemConfig : public caf::actor_system_config {
 public:
  SystemConfig();
};

/// An actor that runs on the network's own thread. Each change of thread on a message's way costs
/// as much as the network does, so the actors that every message passes are of this kind. Their
/// handlers must be short.
class NetworkActor : public caf::io::broker {
 public:
  using broker::broker;

  /// A broker's own leaves the mailbox open, and a message in there can keep the actor alive for
  /// ever.
  bool cleanup(caf::error&& reason, caf::execution_unit* host) override {
    // NOLINTNEXTLINE(bugprone-parent-virtual-call)
    return scheduled_actor::cleanup(std::move(reason), host);
  }
};

template <std::derived_from<NetworkActor> T, class... Args>
caf::actor spawn_on_network(caf::actor_system& system, Args... arguments) {
  caf::actor_config config(&system.middleman().backend());
  return system.spawn_class<T, caf::no_spawn_options>(config, std::move(arguments)...);
}

}  // namespace troupe::actors
