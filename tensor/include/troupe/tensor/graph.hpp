#pragma once

// Capturing kernels once and replaying them, which saves the host's cost of launching each kernel.
// On a GPU this is a CUDA graph; on the CPU, a list of kernels over memory that was planned during
// the capture.

#include <functional>
#include <memory>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Whether the calling thread's kernels are being recorded rather than run.
bool is_capturing();

/// The kernels that some work launches on one device. A replay reads and writes the very tensors
/// that the work did, so new inputs are copied into those. Whatever the work decided on the host is
/// fixed, with two exceptions: a replay draws the random numbers that the work would draw then, and
/// its backward passes add to each leaf's `grad()` as it is then.
class Graph {
 public:
  /// Calls `work` twice, to warm up and to capture, and runs none of its kernels. The tensors that
  /// the second call makes get their values at each replay. `work` cannot read a value on the host,
  /// use another stream or step an optimizer: that throws, as does making a graph within `work`.
  Graph(Device device, const std::function<void()>& work);
  Graph(Graph&& other) noexcept;
  Graph& operator=(Graph&& other) noexcept;
  ~Graph();

  /// Runs the kernels on the current stream. Replays on different streams must not overlap, nor may
  /// two threads replay at once. Throws during a capture on the graph's device, if `set_data` has
  /// moved a tensor that the work uses, or if a `grad()` that the work reads has become defined or
  /// undefined since the capture.
  void replay() const;

  /// Whether the tensors, modules and variables that the work read are as they were at the capture.
  /// The elements of tensors on the graph's device are free to change.
  bool is_current() const;
  /// Whether something that the work read has changed for good, so that `is_current` can never be
  /// true again.
  bool is_obsolete() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

using TensorFunction = std::function<Tensors(const Tensors&)>;

/// Wraps `function` so that calls replay a graph. The arguments must be on one device. The graph is
/// captured anew when their shapes, types or `requires_grad` change, or the precision or gradient
/// mode, or anything but the elements of the tensors and modules that `function` closes over. Plain
/// C++ values that it reads, such as a `double`, are fixed by the capture; pass such values as
/// tensors. A function whose effects a replay cannot repeat, such as storing a tensor in a
/// variable, is called directly instead.
///
/// The results are new tensors, and gradients pass through them to the arguments and to what the
/// function closes over. Copies of the returned function share graphs, and any thread may call it.
/// A call without a defined argument is an `InputError`. Within a capture it just calls `function`.
TensorFunction compile(TensorFunction function);

}  // namespace troupe
