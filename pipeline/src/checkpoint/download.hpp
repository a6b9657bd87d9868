#pragma once

#include <functional>
#include <vector>

#include "checkpoint/inbox.hpp"
#include "protocol/state.hpp"

namespace troupe::pipeline {

/// The driver's end of the stages' snapshots. One thread at a time reads it, which need not be the
/// one that goes on training. Reading throws a `StageError` or a `NodeLoss` if it cannot go on.
class Download {
 public:
  /// Has the first replica take a snapshot, once it has done all that it was told so far.
  Download(Exchange& exchange, const Job& job, int64_t steps);
  Download(const Download&) = delete;
  Download& operator=(const Download&) = delete;
  ~Download();

  int64_t steps() const { return steps_; }
  /// In the order of their names.
  const std::vector<StateItem>& items();
  /// Gives `take` one item's elements, a chunk at a time. Each item can be read once.
  void read(size_t item, const std::function<void(const Tensor&)>& take);
  /// For as long as this lasts.
  State state();

  /// Makes reading fail. Any thread may call it.
  void cancel() const { inbox_.cancel(); }

 private:
  struct Source {
    int stage = 0;
    size_t item = 0;
  };

  Inbox inbox_;
  std::vector<Address> stages_;
  int64_t steps_;
  bool is_listed_ = false;
  std::vector<StateItem> items_;
  std::vector<Source> sources_;  // By item.
};

}  // namespace troupe::pipeline
