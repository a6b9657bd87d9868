#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "troupe/pipeline/pipe.hpp"

namespace troupe::pipeline {

class Deployment;

/// All that has changed a pipe's state, in a form that can be done again.
///
/// A *base* is a state from which the entries lead to the present: a checkpoint, or the start.
class Journal {
 public:
  /// If it ends a step, it returns the result.
  using Deed = std::function<std::optional<StepResult>(Deployment&)>;
  /// Counts entries since the pipe was made.
  using Position = uint64_t;

  enum class Effect : uint8_t { gradients, weights, step };

  struct Entry {
    Effect effect = Effect::gradients;
    Deed deed;
    int64_t bytes = 0;  ///< What the deed keeps alive.
  };

  /// In place of a checkpoint's step.
  static constexpr int64_t start = -1;

  Position end() const { return first_ + entries_.size(); }
  int64_t bytes() const { return bytes_; }
  /// The newest first.
  std::vector<int64_t> bases() const;

  void add(Entry entry);
  /// Strikes out what has been done towards the coming step's gradients.
  void drop_gradients();
  /// `base` is the state at `position`, unless that has been forgotten since.
  void add_base(int64_t base, Position position);
  /// Forgets all but the newest bases, and the entries that only the others needed.
  void keep_bases(size_t count);

  /// Calls `replayed` after each entry from `base` on.
  void replay(int64_t base, Deployment& deployment,
              const std::function<void(const std::optional<StepResult>&)>& replayed) const;

 private:
  std::deque<Entry> entries_;
  Position first_ = 0;
  int64_t bytes_ = 0;
  std::map<int64_t, Position> bases_;
};

/// Copies that the caller's later changes do not reach, and their size.
struct Keepsakes {
  Tensors operator()(Tensors tensors);
  Batch operator()(const Batch& batch) { return batch.repack((*this)(batch.unpack())); }

  int64_t bytes = 0;
};

/// `weights`, of which a tensor that reads differently the second time is an `Error`.
Weights pinned(Weights weights);

}  // namespace troupe::pipeline
