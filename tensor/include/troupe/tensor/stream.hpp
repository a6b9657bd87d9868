#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <utility>

#include "troupe/tensor/device.hpp"

namespace troupe {

class DeviceQueue;
class Marker;

/// A point in a stream's work. It completes once, with the error of that work if there was one.
/// Copies are the same event, and any thread may use them.
class Event {
 public:
  using Callback = std::function<void(const std::exception_ptr& error)>;

  Event();

  /// Only the first call counts. It throws what a callback threw, after calling all the others.
  void complete(const std::exception_ptr& error = nullptr) const;
  bool is_complete() const;
  /// Blocks until the event completes, and throws its error.
  void wait() const;
  /// Calls `callback` on the thread that completes the event, or at once if it is complete. For
  /// work on a GPU that is one thread for the whole process, so a callback must not block.
  void then(Callback callback) const;

  // The next three are Troupe's own. On a GPU the host first issues the work, and the device
  // finishes it later.

  /// Instead of `complete`: the event will complete when the device reaches `marker`.
  void complete_at(std::shared_ptr<const Marker> marker) const;
  /// A view of this event that completes as soon as `complete` or `complete_at` is called, without
  /// waiting for the device.
  Event issued() const;
  /// What `complete_at` was given; null before, and for work on the host.
  std::shared_ptr<const Marker> marker() const;

 private:
  struct State;
  void settle(const std::exception_ptr& error, std::shared_ptr<const Marker> marker) const;

  std::shared_ptr<State> state_;
  bool awaits_device_ = true;
};

/// A queue of tasks that run in order on one device, possibly after the call that queued them.
/// When a task throws, the stream skips later tasks and its events carry the error, until
/// `synchronize` has reported it. A stream without a thread runs each task at once, and throws its
/// error there. Any thread may use a stream; only Troupe derives from this class.
class Stream {
 public:
  using Task = std::function<void()>;

  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  virtual Device device() const = 0;
  /// Whether the calling thread may run work for this stream at once instead of queuing it, as it
  /// may from within one of the stream's tasks.
  virtual bool runs_inline() const = 0;
  virtual void enqueue(Task task) = 0;
  /// An event that completes when everything queued so far has run.
  virtual Event record() = 0;
  /// Holds back later tasks, but not the caller, until `event` completes, and inherits its error.
  virtual void wait(const Event& event) = 0;
  /// Blocks until everything queued so far has run, and throws the error of a task that failed.
  virtual void synchronize() = 0;
  /// Troupe's own: the device queue to which this stream's tasks issue their kernels. Null on the
  /// CPU, where a task itself computes.
  virtual DeviceQueue* queue() const { return nullptr; }
};

using StreamPtr = std::shared_ptr<Stream>;

/// On the CPU this stream is synchronous: it runs each task at once, on the calling thread.
const StreamPtr& default_stream(Device device = {});

/// A further stream like the default one, with no thread of its own. On a GPU its kernels overlap
/// with those of other streams. `Node::new_stream` gives streams that have a thread.
StreamPtr new_stream(Device device = {});

/// The stream on which the calling thread's operations on `device` are launched.
const StreamPtr& current_stream(Device device = {});

/// Makes a stream the calling thread's current one for its device, until the scope ends. Throws
/// if it is null, or if it would replace a stream that is being captured.
class [[nodiscard]] UseStream {
 public:
  explicit UseStream(StreamPtr stream);
  UseStream(const UseStream&) = delete;
  UseStream& operator=(const UseStream&) = delete;
  ~UseStream();

 private:
  friend const StreamPtr& current_stream(Device device);
  StreamPtr stream_;
  const UseStream* outer_;
};

/// Runs a CPU kernel, or the host code that issues a GPU kernel, on the device's current stream.
/// `kernel` may run later and on that stream's own thread, so it must capture its tensors by value.
template <class Kernel>
void launch(Device device, Kernel&& kernel) {
  Stream& stream = *current_stream(device);
  if (stream.runs_inline()) {
    kernel();
  } else {
    stream.enqueue(std::forward<Kernel>(kernel));
  }
}

template <class Kernel>
void launch(Kernel&& kernel) {
  launch(Device{}, std::forward<Kernel>(kernel));
}

/// How many threads each CPU kernel may use when it runs on the calling thread. Setting less
/// than 1 is an `InputError`.
int thread_budget();
void set_thread_budget(int threads);

}  // namespace troupe
