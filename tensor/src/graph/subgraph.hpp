#pragma once

#include <vector>

#include "troupe/tensor/autograd.hpp"

namespace troupe::autograd {

/// The operations that are recorded from its making on, seen from outside as one. They may use
/// any tensor, so what they depend on is found by following their edges.
class Subgraph {
 public:
  Subgraph();

  /// Notes tensors that the operations gave, and returns the edges to start backward from.
  std::vector<Edge> add_results(const Tensors& results);

  /// Where gradients leave it: at leaves, and at earlier operations.
  const std::vector<Edge>& exits() const { return exits_; }

  /// For `record`: one tensor per exit whose gradient goes there. Their values mean nothing.
  Tensors stand_ins(Device device) const;

  /// What reaches each exit; undefined where nothing does. The operations keep what they saved.
  Tensors backward(const std::vector<Edge>& roots, const Tensors& grads) const;

 private:
  uint64_t since_;
  std::vector<Edge> exits_;
};

}  // namespace troupe::autograd
