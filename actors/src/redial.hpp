#pragma once

#include <chrono>
#include <future>
#include <optional>
#include <thread>

#include "troupe/actors/node.hpp"

namespace troupe {

/// Calls a lost node, on a thread of its own, until one answers at its address.
class Redial {
 public:
  /// If the one that answers is `lost` itself, the result waits for `probation`.
  Redial(Node& node, HostPort address, NodeId lost, std::chrono::milliseconds probation);

  /// Empty for as long as nobody has answered.
  std::optional<NodeId> answer() const;

 private:
  std::shared_future<NodeId> answer_;
  std::jthread caller_;
};

}  // namespace troupe
