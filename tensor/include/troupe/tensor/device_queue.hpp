#pragma once

// Troupe's own: not part of the compatibility promise.
//
// What lies under a stream on a device that runs asynchronously to the host. With CUDA, a
// `DeviceQueue` is a CUDA stream and a `Marker` is a CUDA event. A back end implements these two
// classes; `Stream` and `Event` are built on them.

#include <memory>

#include "troupe/tensor/storage.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe {

/// A point in a queue's work. Any thread may use it, and it may outlive the queue. Both calls throw
/// if the device has failed.
class Marker {
 public:
  Marker() = default;
  Marker(const Marker&) = delete;
  Marker& operator=(const Marker&) = delete;
  virtual ~Marker() = default;

  /// Never blocks. Polling is enough to see it become true; nobody has to synchronize.
  virtual bool is_reached() const = 0;
  virtual void synchronize() const = 0;
};

/// A point in a queue's work, whose time the device notes.
class Timestamp {
 public:
  Timestamp() = default;
  Timestamp(const Timestamp&) = delete;
  Timestamp& operator=(const Timestamp&) = delete;
  virtual ~Timestamp() = default;

  /// Blocks until the device has reached both. `other` is of the same device.
  virtual double seconds_since(const Timestamp& other) const = 0;
};

/// Kernels that run in order. A back end issues each kernel inside `launch(device, ...)`, to
/// `current_stream(device)->queue()`, and allocates for that queue too. Several threads may use one
/// at once. Destroying it does not wait, and what it has queued still runs.
class DeviceQueue {
 public:
  DeviceQueue() = default;
  DeviceQueue(const DeviceQueue&) = delete;
  DeviceQueue& operator=(const DeviceQueue&) = delete;
  virtual ~DeviceQueue() = default;

  /// The point after everything issued so far.
  virtual std::shared_ptr<const Marker> mark() = 0;
  virtual std::shared_ptr<const Timestamp> timestamp() = 0;
  /// Holds back later kernels, but not the caller. `marker` may be of another GPU.
  virtual void wait(const Marker& marker) = 0;
  /// Blocks until every queued kernel has run. Throws, once, any error that a kernel found, such as
  /// an index out of range.
  virtual void synchronize() = 0;
  /// Once `storage` is freed, its memory is not reused until this queue has run all the kernels
  /// that it held at that moment. The back end's own kernels do this for their operands without
  /// being asked.
  virtual void keep(const Storage& storage) = 0;
};

/// A stream without a thread: its tasks run at once, and their kernels go to `queue`. Without a
/// queue it is synchronous. This is what a back end's default stream is.
StreamPtr direct_stream(Device device, std::shared_ptr<DeviceQueue> queue);

}  // namespace troupe
