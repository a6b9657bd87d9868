#pragma once

// How a connection becomes the link between two nodes. They have one link at a time, however often
// and from whichever end they dial.
//
//     dialler                          listener
//     Hello      ───────────────▶
//                ◀───────────────      Welcome: this is the link now, or
//                                      Welcome: that other connection is, or is about to be
//     Hello: I have lost that one ▶    (only if so)
//
// Only the second hello ends the old link. So a first hello that arrives late, after its dialler
// has given up, does no harm.

#include <optional>
#include <string>
#include <vector>

#include "link/transport.hpp"
#include "net/peer_identity.hpp"

namespace troupe::actors {

struct Hello {
  std::vector<std::string> names;
  std::optional<MemoryOffer> memory;
  ConnectionId held = 0;     ///< The dialler's link to this node, if it has one.
  ConnectionId lost = 0;     ///< The link that a welcome named, if the dialler no longer has it.
  int64_t heartbeat_ms = 0;  ///< How often the sender wants a heartbeat.

  TROUPE_FIELDS(names, memory, held, lost, heartbeat_ms)
};

struct Welcome {
  std::string refusal;
  ConnectionId link = 0;
  bool shares_memory = false;
  int64_t heartbeat_ms = 0;

  TROUPE_FIELDS(refusal, link, shares_memory, heartbeat_ms)
};

}  // namespace troupe::actors
