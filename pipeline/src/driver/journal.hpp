#pragma once

#include <deque>
#include <map>

#include "driver/operations.hpp"

namespace troupe::pipeline {

/// The operations that have changed a pipe's state, for replaying them after a rollback.
///
/// A *base* is a state from which the entries lead to the present: a checkpoint, or the start.
class Journal {
 public:
  /// Counts entries since the pipe was made.
  using Position = uint64_t;

  /// The base that needs no checkpoint, in place of a checkpoint's step.
  static constexpr int64_t start = -1;

  Position end() const { return first_ + entries_.size(); }
  const Operation& at(Position position) const { return entries_.at(position - first_).operation; }
  int64_t bytes() const { return bytes_; }
  /// The position of each base, by its step.
  const std::map<int64_t, Position>& bases() const { return bases_; }

  /// Keeps copies of the operation's tensors, which the caller may change afterwards. Consecutive
  /// steps of `fit` share one entry.
  void add(Operation operation);
  /// Strikes out the entries that have added to the coming step's gradients.
  void drop_gradients();

  /// Where a checkpoint that is taken now would lie. It holds no gradients, so it lies before those
  /// of the coming step; or nowhere, if weights were loaded after some of them.
  std::optional<Position> mark(bool has_gradients);
  /// `base` is the state at `position`, unless the entries after that are already forgotten.
  void add_base(int64_t base, Position position);
  void drop_base(int64_t base) { bases_.erase(base); }
  /// Forgets all but the newest bases, and the entries that only the others needed.
  void keep_bases(size_t count);
  /// The loader is gone, so this forgets the bases from which a replay would need it.
  void forget_loader() { forget_before(fit_end_); }

 private:
  struct Entry {
    Operation operation;
    int64_t bytes = 0;
  };

  bool extend_last(const FitSteps& steps);
  void forget_before(Position position);

  std::deque<Entry> entries_;
  Position first_ = 0;
  Position fit_end_ = 0;
  Position last_mark_ = 0;
  bool has_gradients_ = false;
  std::optional<Position> before_gradients_ = 0;
  int64_t bytes_ = 0;
  std::map<int64_t, Position> bases_;
};

}  // namespace troupe::pipeline
