#pragma once

// Troupe's own: not part of the compatibility promise.

#include <functional>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// One rank of a group of devices that move tensors among themselves without the host, as NCCL
/// does. No two ranks are on the same device, and each should have a process of its own: while one
/// rank's operation waits, allocating memory or loading a kernel may block in the whole process.
///
/// Each operation is launched on the current stream, and holds that stream up until the other side
/// runs its part. Nothing is buffered and there are no tags: between two ranks, sends and receives
/// pair up in order, and must agree in bytes. Tensors are contiguous, not empty, and on the device.
/// There is no sum, since NCCL would choose the order of its additions.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  /// Aborts, and so never waits for another rank.
  virtual ~Communicator() = default;

  /// Blocks until every rank has called `join`. Call it before any operation.
  virtual void join() = 0;

  virtual void send(const Tensor& x, int peer) = 0;
  virtual void receive(const Tensor& out, int peer) = 0;
  /// The operations that `issue` calls make progress together, so two ranks may both send first.
  virtual void group(const std::function<void()>& issue) = 0;

  /// Throws if the transport has failed, which leaves an operation waiting for ever. Any thread may
  /// call it, and it never blocks.
  virtual void check() = 0;

  /// Any thread may abort, at any time and more than once. `join` and later operations then throw.
  /// Operations that are already queued end with unspecified values in their tensors, and the
  /// stream goes on and stays usable.
  virtual void abort() = 0;
};

}  // namespace troupe
