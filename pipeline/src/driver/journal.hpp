#pragma once

#include <deque>
#include <set>

#include "events/operations.hpp"
#include "protocol/version.hpp"

namespace troupe::pipeline {

/// The operations that have changed a pipe's state, for replaying them after a rollback.
class Journal {
 public:
  /// Counts entries since the pipe was made.
  using Position = uint64_t;

  /// A state from which the entries lead to the present.
  struct Base {
    enum class Kind : uint8_t {
      start,  ///< The seed and the given weights.
      checkpoint,
      memory,  ///< Of the nodes, as far as they still have it.
    };

    Kind kind = Kind::start;
    Version version;
    Position position = 0;

    bool is_durable() const { return kind != Kind::memory; }
  };

  Position end() const { return first_ + entries_.size(); }
  const Operation& at(Position position) const { return entries_.at(position - first_).operation; }
  int64_t bytes() const { return bytes_; }
  /// The oldest first.
  const std::vector<Base>& bases() const { return bases_; }
  bool has_durable_base() const;
  /// Where the present state lies, if it has no gradients. That may be within an entry of `fit`,
  /// whose replay passes over the steps that have been taken.
  Position present() const;

  /// Keeps copies of the operation's tensors, which the caller may change afterwards. Consecutive
  /// steps of `fit` share one entry.
  void add(Operation operation);
  /// Strikes out the entries that have added to the coming step's gradients.
  void drop_gradients();

  /// Where a checkpoint that is taken now would lie. It holds no gradients, so it lies before those
  /// of the coming step; or nowhere, if weights were loaded after some of them.
  std::optional<Position> mark(bool has_gradients);
  /// Unless the entries after it are already forgotten. A checkpoint replaces another of its step.
  void add_base(Base base);
  void drop_checkpoint(int64_t steps);

  // These forget bases, and the entries that only those needed.

  void keep_newest_durable_bases(size_t count);
  void keep_bases_in_memory(const std::set<uint64_t>& versions);
  void drop_all_bases();
  /// The loader is gone, so this forgets the bases from which a replay would need it.
  void forget_loader();

 private:
  struct Entry {
    Operation operation;
    int64_t bytes = 0;
  };

  bool extend_last(const FitSteps& steps);
  void forget_before(Position position);
  void forget_unneeded();

  std::deque<Entry> entries_;
  Position first_ = 0;
  Position fit_end_ = 0;
  Position last_mark_ = 0;
  bool has_gradients_ = false;
  std::optional<Position> before_gradients_ = 0;
  int64_t bytes_ = 0;
  std::vector<Base> bases_;
};

}  // namespace troupe::pipeline
