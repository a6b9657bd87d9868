#pragma once

// Sorting is stable in both directions: equal values keep their order. As in PyTorch, NaN is larger
// than every number, and -0 equals 0.

#include <cstdint>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

struct Sorted {
  Tensor values;   ///< They pass gradients back to the input.
  Tensor indices;  ///< i64: where along the dimension each value was.
};

Sorted sort(const Tensor& x, int dim = -1, bool descending = false);
Tensor argsort(const Tensor& x, int dim = -1, bool descending = false);

/// The `k` largest or smallest entries of `dim`, the most extreme first.
Sorted topk(const Tensor& x, int64_t k, int dim = -1, bool largest = true);

}  // namespace troupe
