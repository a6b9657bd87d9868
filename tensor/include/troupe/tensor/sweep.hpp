#pragma once

// Troupe's own: not part of the compatibility promise.

#include <cstdint>
#include <memory>

#include "troupe/tensor/autograd.hpp"

namespace troupe::autograd {

/// A backward pass that its caller steps through, for graphs whose gradients arrive bit by bit.
/// Nodes run once each, in falling order of their sequence numbers, as in `backward`.
class Sweep {
 public:
  explicit Sweep(BackwardOptions options = {});
  Sweep(const Sweep&) = delete;
  Sweep& operator=(const Sweep&) = delete;
  ~Sweep();

  /// Gradients that are fed later go no further than these edges.
  void stop_at(std::vector<Edge> exits);
  /// What has reached each of those; undefined where nothing has.
  const Tensors& at_exits() const;

  /// Sends `grads[i]` along `edges[i]`, which must lead to nodes that have not had their turn.
  void feed(const std::vector<Edge>& edges, const Tensors& grads);
  /// Runs the nodes whose sequence number is `sequence` or more.
  void run_down_to(uint64_t sequence);
  /// Runs all the rest.
  void finish();

 private:
  class Pass;
  std::unique_ptr<Pass> pass_;
};

}  // namespace troupe::autograd
