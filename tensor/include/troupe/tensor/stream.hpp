#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <utility>

#include "troupe/tensor/device.hpp"

namespace troupe {

/// A point in a stream's work. It completes once, with the error of that work if there was one.
/// Copies are the same event, and any thread may use them.
class Event {
 public:
  using Callback = std::function<void(const std::exception_ptr& error)>;

  Event();

  void complete(const std::exception_ptr& error = nullptr) const;
  bool is_complete() const;
  /// Blocks until the event completes, and throws its error.
  void wait() const;
  /// Calls `callback` on the thread that completes the event, or at once if it is complete.
  void then(Callback callback) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// A queue of jobs that run in order on one device, possibly after the call that queued them.
/// When a job throws, the stream skips later jobs and its events carry the error, until
/// `synchronize` has reported it.
class Stream {
 public:
  using Job = std::function<void()>;

  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  virtual Device device() const = 0;
  /// Whether the calling thread's work needs no queue, as when it is one of this stream's jobs.
  virtual bool runs_inline() const = 0;
  virtual void enqueue(Job job) = 0;
  /// An event that completes when everything queued so far has run.
  virtual Event record() = 0;
  /// Holds back later jobs, but not the caller, until `event` completes, and inherits its error.
  virtual void wait(const Event& event) = 0;
  /// Blocks until everything queued so far has run, and throws the error of a job that failed.
  virtual void synchronize() = 0;
};

using StreamPtr = std::shared_ptr<Stream>;

/// On the CPU this stream is synchronous: it runs each job at once, on the calling thread.
const StreamPtr& default_stream(Device device = {});

/// The stream on which the calling thread's operations on `device` are launched.
const StreamPtr& current_stream(Device device = {});

/// Makes a stream the calling thread's current one for its device, until the scope ends.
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

/// Runs a CPU kernel on the current stream. It may run later, so it captures its tensors by value.
template <class Kernel>
void launch(Kernel&& kernel) {
  Stream& stream = *current_stream();
  if (stream.runs_inline()) {
    kernel();
  } else {
    stream.enqueue(std::forward<Kernel>(kernel));
  }
}

/// How many threads each CPU kernel may use when it runs on the calling thread.
int thread_budget();
void set_thread_budget(int threads);

}  // namespace troupe
