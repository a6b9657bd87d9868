#pragma once

#include <deque>
#include <utility>

#include "troupe/tensor/stream.hpp"

namespace troupe::test {

/// Runs nothing until it is synchronized.
class LazyStream final : public Stream {
 public:
  explicit LazyStream(Device device = {}) : device_(device) {}

  Device device() const override { return device_; }
  bool runs_inline() const override { return running_; }
  void enqueue(Task task) override { tasks_.push_back(std::move(task)); }
  void wait(const Event& event) override {
    enqueue([event] { event.wait(); });
  }
  Event record() override {
    Event event;
    enqueue([event] { event.complete(); });
    return event;
  }
  void synchronize() override {
    running_ = true;
    for (; !tasks_.empty(); tasks_.pop_front()) tasks_.front()();
    running_ = false;
  }

 private:
  Device device_;
  std::deque<Task> tasks_;
  bool running_ = false;
};

}  // namespace troupe::test
