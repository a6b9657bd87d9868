#pragma once

// Troupe's own: not part of the compatibility promise.

#include <cstdint>
#include <functional>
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

  /// Gradients that are fed after this call stop at these edges, and add up in `at_exits()`.
  void stop_at(std::vector<Edge> exits);
  /// The sum that has reached each exit; undefined where nothing has.
  const Tensors& at_exits() const;

  /// `check` is called before each node, and may throw to end the pass.
  void check_with(std::function<void()> check);

  /// Sends `grads[i]` along `edges[i]`, which must lead to nodes that the sweep has not yet passed.
  void feed(const std::vector<Edge>& edges, const Tensors& grads);
  /// Runs the nodes whose sequence number is `sequence` or more.
  void run_down_to(uint64_t sequence);
  /// Runs all remaining nodes.
  void finish();

 private:
  class Pass;
  std::unique_ptr<Pass> pass_;
};

// Distributed autograd marks leaves, so that an optimizer can tell why one has no gradient. Any
// thread may call these.

/// Whether a leaf has a gradient in an `rpc::Context`, and whether that gradient has been read. An
/// `rpc::Optimizer`'s step, or `set_grad`, resets the state to `none`.
enum class ContextGradient : uint8_t { none, unread, read };
void note_context_gradient(const Tensor& leaf, ContextGradient state);
/// Whether `leaf` came from another worker outside any context, so that its gradient stays here.
void note_fetched_copy(const Tensor& leaf, bool is_copy);
bool is_fetched_copy(const Tensor& leaf);

}  // namespace troupe::autograd
