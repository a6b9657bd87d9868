#pragma once

// Passing tensors from one stream to another, with their gradients:
//
//   forward    previous: x ─▶ copy ─▶ event ┐         backward is the same from right to left
//              next:                        └▶ wait ─▶ y
//
// `next` is free to compute between the two calls, which is how transfers overlap with work. Any
// thread may call these, and no stream may be null.

#include "troupe/tensor/stream.hpp"
#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// New tensors on `next`'s device, which `previous` fills after the work that it has queued.
Tensors copy(const StreamPtr& previous, const StreamPtr& next, const Tensors& tensors);

/// The same tensors, once `next` has been told to wait for what `previous` has queued.
Tensors wait(const StreamPtr& previous, const StreamPtr& next, const Tensors& tensors);

/// Holds back `next`'s later work until `previous` has run what it has queued so far.
void wait_stream(const StreamPtr& next, const StreamPtr& previous);

/// Keeps `tensor`'s memory from being reused until `stream` has run what it has queued so far.
/// Troupe's kernels do that themselves; call this for tasks that hold only a pointer.
void record_stream(const Tensor& tensor, const StreamPtr& stream);

}  // namespace troupe
