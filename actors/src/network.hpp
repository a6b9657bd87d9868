#pragma once

// CAF's network layer, with deadlines and with errors that name the cause.

#include <chrono>
#include <string>
#include <vector>

#include <caf/actor.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/io/broker.hpp>
#include <caf/io/middleman.hpp>

#include "troupe/actors/address.hpp"
#include "troupe/actors/credentials.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::actors {

/// The settings of a node's actor system, with mutual TLS on every connection.
class SystemConfig : public caf::actor_system_config {
 public:
  explicit SystemConfig(const Credentials& credentials);

 private:
  std::string keep(const std::string& text);

  std::vector<Descriptor> files_;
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

/// Returns the port.
uint16_t publish(const caf::actor& actor, const HostPort& address);

/// The actor that is published at `address`. Throws a `NodeError` that gives only the cause.
caf::actor reach(caf::actor_system& system, const HostPort& address,
                 std::chrono::milliseconds patience);

/// These end connections without waiting for the other side, which may be frozen.
void disconnect(caf::actor_system& system, const caf::node_id& node);
void disconnect_all(caf::actor_system& system);

/// The cause to give when a node stays silent.
std::string silence(std::chrono::milliseconds patience);

}  // namespace troupe::actors
