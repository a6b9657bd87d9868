#pragma once

#include <future>
#include <optional>
#include <thread>

#include "troupe/actors/node.hpp"

namespace troupe {

/// Calls a lost node, on a thread of its own, until one answers at its address.
class Redial {
 public:
  Redial(Node& node, HostPort address);

  /// Empty for as long as nobody has answered.
  std::optional<NodeId> answer() const;

 private:
  std::shared_future<NodeId> answer_;
  std::jthread caller_;
};

}  // namespace troupe
