#pragma once

#include <memory>

#include "core/capture.hpp"

namespace troupe {

/// Keeps one leaf's `grad()` right across the replays of a graph.
///
/// Captured kernels cannot know which tensor will be the leaf's `grad()` at a replay, or whether
/// there will be one. So they work on a fixed buffer, which a replay first fills with the leaf's
/// present gradient. The buffer then stays as the leaf's gradient, and `grad()` copies it to new
/// memory before handing it out.
class GraphGradient {
 public:
  /// From what the warm-up did with the leaf.
  explicit GraphGradient(const Capture::Leaf& rehearsed);

  const Tensor& leaf() const { return use_.tensor; }
  /// Makes the buffer the leaf's gradient for the capture, and returns the note on the leaf that
  /// the capture starts from.
  Capture::Leaf bind() const;
  /// Records what the capture did. Call it while the leaf still has the gradient that the work
  /// left.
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
