#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <tuple>

#include "troupe/pipeline/schedule.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe::pipeline {

/// A partition has the inputs for one direction of one microbatch.
struct Offer {
  uint64_t pass = 0;
  int partition = 0;
  int microbatch = 0;
  bool forward = true;
  /// The stream's task for an action. One offer covers both halves of a split backward.
  std::function<Stream::Task(const Action&)> task;
};

/// A stage's list of work. Offers come in any order, and tasks leave in the list's.
class WorkList {
 public:
  /// Gives the task, or null while it cannot start. It is asked again at each `poll`.
  using Item = std::function<Stream::Task()>;

  explicit WorkList(std::function<void(Stream::Task)> start) : start_(std::move(start)) {}

  void add(uint64_t pass, const std::vector<Action>& actions);
  void add(Item item);
  void offer(Offer offer);
  /// Starts every task at the head of the list that can start.
  void poll();
  void clear();

 private:
  using Key = std::tuple<uint64_t, int, int, bool>;

  Stream::Task take(uint64_t pass, const Action& action);

  std::function<void(Stream::Task)> start_;
  std::deque<Item> list_;
  std::map<Key, Offer> offers_;
};

}  // namespace troupe::pipeline
