#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "transport.hpp"
#include "troupe/actors/address.hpp"

namespace troupe::actors {

/// Raise this with any change to what nodes send each other. `Hello` and `Welcome` themselves must
/// keep their form, so that any two versions can tell that they differ.
inline constexpr int protocol_version = 2;

/// From the node that dials, once TLS has shown that both belong to one cluster.
struct Hello {
  int protocol = protocol_version;
  NodeId node = 0;
  std::vector<std::string> names;
  std::optional<MemoryOffer> memory;

  TROUPE_FIELDS(protocol, node, names, memory)
};

struct Welcome {
  NodeId node = 0;
  std::string refusal;  ///< Empty if the link is made.
  bool shares_memory = false;

  TROUPE_FIELDS(node, refusal, shares_memory)
};

/// Why a node that has registered `names` turns `hello` down, in words for the dialler; or empty.
std::string refusal(const Hello& hello, const std::vector<std::string>& names);

}  // namespace troupe::actors
