#include "job_queue.hpp"

namespace troupe::actors {

JobQueue::Record::Record(const Event& event, bool clears_error)
    : event(new Event(event),
            [](const Event* last) {
              if (!last->is_complete()) {
                last->complete(std::make_exception_ptr(Error("the stream's node has ended")));
              }
              delete last;
            }),
      clears_error(clears_error) {}

void JobQueue::push(Entry entry) {
  entries_.push_back(std::move(entry));
  if (entries_.size() == 1) resume();
}

void JobQueue::resume() {
  for (; !entries_.empty(); entries_.pop_front()) {
    const auto* wait = std::get_if<Wait>(&entries_.front());
    if (wait != nullptr && !wait->event.is_complete()) {
      await_(wait->event);
      return;
    }
    run(entries_.front());
  }
}

void JobQueue::run(const Entry& entry) try {
  if (const auto* record = std::get_if<Record>(&entry)) {
    record->event->complete(record->clears_error ? std::exchange(error_, nullptr) : error_);
  } else if (error_) {
    return;
  } else if (const auto* wait = std::get_if<Wait>(&entry)) {
    wait->event.wait();  // It is complete, so this only passes on its error.
  } else {
    std::get<Stream::Job>(entry)();
  }
} catch (...) {
  error_ = std::current_exception();
}

}  // namespace troupe::actors
