#pragma once

#include <string>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Describes everything about `tensors` that a graph's kernels depend on, as in "[f32(2, 3) on cpu,
/// undefined]".
inline std::string signature(const Tensors& tensors) {
  std::string text;
  for (const Tensor& x : tensors) {
    text += text.empty() ? "" : ", ";
    text += x.defined() ? fmt::format("{}{} on {}", x.dtype(), x.shape(), x.device()) : "undefined";
  }
  return "[" + text + "]";
}

}  // namespace troupe
