#include "streams/task_queue.hpp"

namespace troupe::actors {

TaskQueue::Record::Record(const Event& event, bool clears_error)
    : event(new Event(event),
            [](const Event* last) {
              if (!last->issued().is_complete()) {
                last->complete(std::make_exception_ptr(Error("the stream's node has ended")));
              }
              delete last;
            }),
      clears_error(clears_error) {}

void TaskQueue::push(Entry entry) {
  entries_.push_back(std::move(entry));
  if (entries_.size() == 1) resume();
}

void TaskQueue::resume() {
  for (; !entries_.empty(); entries_.pop_front()) {
    if (const auto* wait = std::get_if<Wait>(&entries_.front())) {
      // A device waits for another by itself, once the awaited work has been issued.
      const Event awaited = device_->queue() != nullptr ? wait->event.issued() : wait->event;
      if (!awaited.is_complete()) {
        await_(awaited);
        return;
      }
    }
    run(entries_.front());
  }
}

void TaskQueue::run(const Entry& entry) try {
  if (const auto* record = std::get_if<Record>(&entry)) {
    complete(*record);
  } else if (error_) {
    return;
  } else if (const auto* wait = std::get_if<Wait>(&entry)) {
    device_->wait(wait->event);  // Does not block now; throws the event's error.
  } else {
    std::get<Stream::Task>(entry)();
  }
} catch (...) {
  error_ = std::current_exception();
}

void TaskQueue::complete(const Record& record) {
  std::shared_ptr<const Marker> marker;
  try {
    if (record.clears_error) {
      device_->synchronize();
    } else {
      marker = device_->record().marker();
    }
  } catch (...) {
    if (!error_) error_ = std::current_exception();
  }
  if (error_) {
    record.event->complete(record.clears_error ? std::exchange(error_, nullptr) : error_);
  } else {
    record.event->complete_at(std::move(marker));
  }
}

}  // namespace troupe::actors
