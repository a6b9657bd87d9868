#include <deque>

#include "rpc/calls/runtime.hpp"

namespace troupe::rpc {

struct WorkerEvents::Queue final : Observer {
  void on_change(const Worker& worker) override {
    std::unique_lock lock(mutex);
    const std::optional<Promise<Worker>> reader = take_reader();
    if (!reader) events.push_back(worker);
    lock.unlock();
    if (reader) reader->set(worker);
  }

  void on_stop() override {
    std::unique_lock lock(mutex);
    end = std::make_exception_ptr(Error("RPC has ended, so there are no more events"));
    const auto waiting = std::exchange(readers, {});
    lock.unlock();
    for (const Promise<Worker>& reader : waiting) reader.fail(end);
  }

  /// A reader that was cancelled takes no event.
  std::optional<Promise<Worker>> take_reader() {
    while (!readers.empty()) {
      Promise<Worker> reader = std::move(readers.front());
      readers.pop_front();
      if (!reader.future().is_ready()) return reader;
    }
    return std::nullopt;
  }

  std::mutex mutex;
  std::deque<Worker> events;
  std::deque<Promise<Worker>> readers;
  std::exception_ptr end;
};

WorkerEvents::WorkerEvents() : queue_(std::make_shared<Queue>()) {
  runtime()->add_observer(queue_);
}

Future<Worker> WorkerEvents::next() const {
  const Promise<Worker> reader;
  const std::scoped_lock lock(queue_->mutex);
  if (!queue_->events.empty()) {
    reader.set(queue_->events.front());
    queue_->events.pop_front();
  } else if (queue_->end) {
    reader.fail(queue_->end);
  } else {
    queue_->readers.push_back(reader);
    reader.future().observe([kept = queue_](const AnyFuture&) {});  // Until it is answered.
  }
  return reader.future();
}

}  // namespace troupe::rpc
