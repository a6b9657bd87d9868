#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "troupe/actors/wire.hpp"

namespace troupe {

/// Where a node listens.
struct HostPort {
  std::string host = "127.0.0.1";
  uint16_t port = 0;

  /// From "host:port" or "[v6 address]:port". Anything else is an `InputError`.
  static HostPort parse(std::string_view text);

  bool operator==(const HostPort&) const = default;
  TROUPE_FIELDS(host, port)
};

std::string to_string(const HostPort& address);

/// Random, so a node that is started again is a different node.
using NodeId = uint64_t;

/// An actor's place in a cluster. Unlike a CAF handle, it may be passed on by any third node: it is
/// always reached over a direct link.
struct Address {
  NodeId node = 0;
  std::string name;

  TROUPE_FIELDS(node, name)
};

/// A node could not be reached, or was lost.
class NodeError : public Error {
 public:
  using Error::Error;
};

}  // namespace troupe

template <>
struct fmt::formatter<troupe::HostPort> : troupe::FormatAsString {};
