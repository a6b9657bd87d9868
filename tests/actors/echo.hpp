#pragma once

// Every node of this test program has a service, "echo", that sends each `Echo` back.

#include <filesystem>

#include <caf/scoped_actor.hpp>
#include <gtest/gtest.h>

#include "harness/harness.hpp"
#include "troupe/actors/caf/exchange.hpp"

namespace troupe::test {

struct Echo {
  Address sender;
  Tensors tensors;
  TROUPE_MESSAGE("test.echo", sender, tensors)
};

/// An actor that the test's own thread drives.
class Inbox {
 public:
  explicit Inbox(Node& node) : exchange_(&node.exchange()), self_(exchange_->system()) {}

  template <class T>
  T next() {
    T received;
    self_->receive([&](T& message) { received = std::move(message); });
    return received;
  }

  Tensors echo(NodeId node, const Tensors& tensors) {
    watch(node);
    exchange_->send({node, "echo"}, Echo{address_, tensors});
    Tensors echoed;
    self_->receive([&](const Echo& echo) { echoed = echo.tensors; },
                   [](const NodeLost& lost) { ADD_FAILURE() << lost.cause; });
    return echoed;
  }

  void watch(NodeId node) { exchange_->watch(node, caf::actor_cast<caf::actor>(self_)); }

 private:
  Exchange* exchange_;
  caf::scoped_actor self_;
  Address address_ = exchange_->enroll("inbox", caf::actor_cast<caf::actor>(self_));
};

inline Process start_node() { return {"/proc/self/exe", {"node"}}; }

inline int64_t open_descriptors(pid_t process) {
  return std::distance(std::filesystem::directory_iterator(fmt::format("/proc/{}/fd", process)),
                       {});
}

}  // namespace troupe::test
