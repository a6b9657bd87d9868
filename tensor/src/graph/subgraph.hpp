#pragma once

#include <vector>

#include "troupe/tensor/autograd.hpp"

namespace troupe::autograd {

/// Treats the operations that are recorded after its construction as a single operation. They may
/// use any tensor, so their inputs are found by following their edges.
class Subgraph {
 public:
  Subgraph();

  /// Notes tensors that the operations gave, and returns the edges to start backward from.
  std::vector<Edge> add_results(const Tensors& results);

  /// The edges by which gradients leave the subgraph: to leaves, and to earlier operations.
  const std::vector<Edge>& exits() const { return exits_; }

  /// Inputs for `record`: one placeholder per exit, whose gradient goes to that exit. The
  /// placeholders' values mean nothing.
  Tensors stand_ins(Device device) const;

  /// What reaches each exit; undefined where nothing does. The operations keep what they saved.
  Tensors backward(const std::vector<Edge>& roots, const Tensors& grads) const;

 private:
  uint64_t since_;
  std::vector<Edge> exits_;
};

}  // namespace troupe::autograd
