#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <variant>

#include "troupe/tensor/stream.hpp"

namespace troupe::actors {

/// Runs a stream's work in order. After an error it skips tasks until a `Record` clears the error.
class TaskQueue {
 public:
  /// Holds back later entries until the event completes.
  struct Wait {
    Event event;
  };

  /// Completes an event. If it is dropped before its turn, the event fails, so nobody waits in
  /// vain.
  struct Record {
    Record(const Event& event, bool clears_error);

    std::shared_ptr<const Event> event;
    bool clears_error;
  };

  using Entry = std::variant<Stream::Task, Wait, Record>;

  /// `await(event)` must arrange a call of `resume` once the event has completed. `device`
  /// is a stream without a thread, on which the tasks' kernels keep running after they return.
  explicit TaskQueue(std::function<void(const Event&)> await, StreamPtr device = new_stream())
      : await_(std::move(await)), device_(std::move(device)) {}

  /// Runs `entry` now, unless a `Wait` holds it back.
  void push(Entry entry);
  void resume();
  void clear() { entries_.clear(); }

 private:
  void run(const Entry& entry);
  void complete(const Record& record);

  std::function<void(const Event&)> await_;
  StreamPtr device_;
  std::deque<Entry> entries_;  // If there are any, the first is a `Wait`.
  std::exception_ptr error_;
};

}  // namespace troupe::actors
