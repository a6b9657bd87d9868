#pragma once

#include <string>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// All about some tensors that a graph's kernels depend on, as "[f32(2, 3) on cpu, undefined]".
inline std::string signature(const Tensors& tensors) {
  std::string text;
  for (const Tensor& x : tensors) {
    text += text.empty() ? "" : ", ";
    text += x.defined() ? fmt::format("{}{} on {}", x.dtype(), x.shape(), x.device()) : "undefined";
  }
  return "[" + text + "]";
}

}  // namespace troupe
