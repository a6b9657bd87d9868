#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// A tensor that is read only when it is asked for.
struct LazyTensor {
  Shape shape;
  DType dtype = DType::f32;
  std::function<Tensor()> read;

  static LazyTensor of(const Tensor& tensor) {
    return {tensor.shape(), tensor.dtype(), [tensor = tensor.detach()] { return tensor; }};
  }
};

/// Tensors by name. A model passes between files, modules and nodes in this form, one tensor at a
/// time, so that no process needs all of it in memory.
using Weights = std::map<std::string, LazyTensor>;

/// Throws an `InputError` unless `given` has a tensor called `name`, of that shape.
const LazyTensor& find_weight(const Weights& given, const std::string& name, const Shape& shape);

}  // namespace troupe
