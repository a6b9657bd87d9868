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
  void enqueue(Job job) override { jobs_.push_back(std::move(job)); }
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
    for (; !jobs_.empty(); jobs_.pop_front()) jobs_.front()();
    running_ = false;
  }

 private:
  Device device_;
  std::deque<Job> jobs_;
  bool running_ = false;
};

}  // namespace troupe::test
