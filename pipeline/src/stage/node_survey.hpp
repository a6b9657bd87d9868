#pragma once

// What a node finds out about itself and its links, for a driver. These block.

#include "protocol/messages.hpp"

namespace troupe::pipeline {

/// To a host, which answers at once with `EchoReply`.
struct EchoRequest {
  Address sender;
  Tensor payload;
  TROUPE_MESSAGE("pipeline.echo_request", sender, payload)
};

struct EchoReply {
  TROUPE_MESSAGE("pipeline.echo_reply")
};

/// Times products on the calling stream. If the node `is_idle`, all its tensors count as kept.
Surveyed answer(const Survey& survey, Node& node, bool is_idle);

/// Dials all the targets at once, so that it takes no longer than the patience.
Probed answer(const Probe& probe, Node& node, bool is_busy);

}  // namespace troupe::pipeline
