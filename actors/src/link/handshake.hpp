#pragma once

// How a connection becomes the link between two nodes. They have one link at a time, however often
// and from whichever end they dial.
//
//     dialler                          other
//     Hello      ───────────────▶
//                ◀───────────────      Welcome: this is the link now, or
//                                      Welcome: that other connection is, or is about to be
//     Hello: I have lost that one ▶    (only if so)
//
// So only a dialler that is there to answer can end a link, and a hello that was long on its way
// does no harm.

#include <optional>
#include <string>
#include <vector>

#include "link/transport.hpp"
#include "net/peer_identity.hpp"

namespace troupe::actors {

struct Hello {
  std::vector<std::string> names;
  std::optional<MemoryOffer> memory;
  ConnectionId held = 0;  ///< The dialler's link to this node, if it has one.
  ConnectionId lost = 0;

  TROUPE_FIELDS(names, memory, held, lost)
};

struct Welcome {
  std::string refusal;
  ConnectionId link = 0;
  bool shares_memory = false;

  TROUPE_FIELDS(refusal, link, shares_memory)
};

/// How a node that has registered `names` differs from the dialler, in words for that; or empty.
std::string refusal(const std::vector<std::string>& names,
                    const std::vector<std::string>& diallers);

}  // namespace troupe::actors
