#pragma once

// Troupe's own, and not part of the compatibility promise.
// The two autograd nodes that end one actor's graph and begin the next one's.
//
//   forward     ... -> Send::values() ── message ──▶ Recv::values() -> ...
//   backward    ... <- Send::backward ◀── message ── Recv::take_gradients() <- ...
//
// Tensors cross in one standard layout, both ways, whether or not a process boundary lies between.
// So what follows a boundary computes the same bits wherever it runs.

#include <functional>
#include <memory>

#include "troupe/tensor/autograd.hpp"

namespace troupe {

class Send {
 public:
  explicit Send(const Tensors& tensors);

  /// The tensors to send: without history, but marked if they require a gradient. Call it once.
  Tensors take_values() { return std::exchange(values_, {}); }

  /// Has one edge per tensor, which is null if that needs no gradient.
  const autograd::Node& node() const { return *node_; }

  /// Runs the sender's graph backward, from what the receiver's `take_gradients` gave.
  void backward(const Tensors& gradients, const autograd::BackwardOptions& options = {}) const;

 private:
  Tensors values_;
  std::shared_ptr<autograd::Node> node_;
};

class Recv {
 public:
  /// `check` is called as each gradient arrives, and may throw to stop a pass that would strand it.
  explicit Recv(const Tensors& received, std::function<void()> check = nullptr);

  const autograd::Node& node() const;

  /// The tensors to compute with. Those that were marked require a gradient. Call it once.
  Tensors take_values() { return std::exchange(values_, {}); }

  /// What backward passes have brought since the last call: one gradient per tensor, undefined
  /// where none came. A receiver always answers, so an unused result leaves no sender waiting.
  Tensors take_gradients();

 private:
  class Node;
  Tensors values_;
  std::shared_ptr<Node> node_;
};

}  // namespace troupe
