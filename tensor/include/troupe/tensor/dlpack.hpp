#pragma once

// Sharing memory with other tensor libraries, without a copy. The structure is that of
// <dlpack/dlpack.h>, in any version from 0.6, and of a Python capsule named "dltensor".
//
// Autograd does not see what the other library writes, so it cannot refuse a saved tensor that was
// changed there.

#include "troupe/tensor/tensor.hpp"

struct DLManagedTensor;

namespace troupe {

/// Waits for the current stream, and lends out `tensor`'s memory. The receiver calls the result's
/// `deleter` once, on any thread, after its own work on that memory has ended.
/// Throws for a tensor that requires a gradient, and during a capture.
[[nodiscard]] DLManagedTensor* to_dlpack(const Tensor& tensor);

/// A view of `managed`'s memory, which must be writable. On a GPU, the kernels that fill the memory
/// must have finished. Its `deleter` is called once, on any thread, when no view and no queued
/// kernel needs the memory.
///
/// If this throws, the caller still owns `managed`. It throws a `TypeError` for elements that are
/// no `DType`, a `ShapeError` for negative strides or too many dimensions, and an `Error` for other
/// devices than the CPU and CUDA, or for an address that is no multiple of the element's size.
Tensor from_dlpack(DLManagedTensor* managed);

}  // namespace troupe
