#pragma once

#include <memory>

#include "core/capture.hpp"

namespace troupe {

/// How a graph keeps up one leaf's `grad()`.
///
/// Kernels cannot know which tensor that will be, or whether there will be one. So they work on a
/// buffer, which a replay first fills with what the leaf has. The buffer then stays as the leaf's
/// gradient, and `grad()` moves that to memory of its own before it hands it out.
class GraphGradient {
 public:
  /// From what the warm-up did with the leaf.
  explicit GraphGradient(const Capture::Leaf& rehearsed);

  const Tensor& leaf() const { return use_.tensor; }
  /// Gives the leaf the buffer, for the capture, and returns the capture's first note of it.
  Capture::Leaf bind() const;
  /// Takes in what the capture did, while the leaf still has the gradient that the work left.
  void settle(const Capture::Leaf& captured, const Footprint& memory);

  /// False if the work has asked whether there is a gradient, and the answer has changed.
  bool fits() const;
  void before_replay() const;
  void after_replay() const;

 private:
  Capture::Leaf use_;
  bool had_gradient_;
  std::shared_ptr<const Tensor> buffer_;  // Null if the work found that there is no gradient.
  bool writes_buffer_ = false;
  Tensor result_;
};

}  // namespace troupe
