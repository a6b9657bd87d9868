#pragma once

#include <future>
#include <memory>

#include "link.hpp"
#include "troupe/actors/caf/exchange.hpp"
#include "troupe/actors/registry.hpp"

namespace troupe::actors {

/// The name of the actor that owns a node's links. It is the only actor that other nodes see.
inline constexpr auto endpoint_name = "endpoint";

// What the rest of the node asks of it.

/// Shake hands with this other endpoint.
struct Dial : LocalMessage {
  caf::actor peer;
  std::shared_ptr<std::promise<NodeId>> answer;
};

struct Post : LocalMessage {
  NodeId node = 0;
  Letter letter;
};

struct Watch : LocalMessage {
  NodeId node = 0;
  caf::actor watcher;
};

caf::actor spawn_endpoint(Exchange& exchange, const NodeOptions& options);

/// By the messages' names.
Registry<Decoder>& decoders();

/// Spawns and enrolls every registered service.
void start_services(Exchange& exchange);

}  // namespace troupe::actors
