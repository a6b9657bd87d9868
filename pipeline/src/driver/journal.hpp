#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <ranges>
#include <vector>

#include "troupe/pipeline/pipe.hpp"

namespace troupe::pipeline {

class Deployment;

/// All that has changed a pipe's state, in a form that can be done again.
///
/// A *base* is a state from which the entries lead to the present: a checkpoint, or the start.
class Journal {
 public:
  using Deed = std::function<void(Deployment&)>;
  /// Counts entries since the pipe was made.
  using Position = uint64_t;

  enum class Effect : uint8_t { gradients, weights, step };

  struct Entry {
    Effect effect = Effect::gradients;
    Deed deed;             ///< Null once it is struck out.
    int64_t bytes = 0;     ///< What the deed keeps alive.
    bool borrows = false;  ///< The deed refers to a loader of the caller's.
  };

  /// In place of a checkpoint's step.
  static constexpr int64_t start = -1;

  Position end() const { return first_ + entries_.size(); }
  /// Where a checkpoint that is taken now would lie, since it has no gradients: before those of the
  /// coming step. Nowhere, if weights were loaded after some of them.
  std::optional<Position> settled() const { return settled_; }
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
  /// Forgets the bases from which a replay would need an entry that borrows.
  void forget_borrowed();

  /// Those from `base` on.
  auto since(int64_t base) const {
    return std::views::drop(entries_, static_cast<ptrdiff_t>(bases_.at(base) - first_));
  }

 private:
  void forget_before(Position position);

  std::deque<Entry> entries_;
  std::optional<Position> settled_ = 0;
  Position borrowed_end_ = 0;
  Position first_ = 0;
  int64_t bytes_ = 0;
  std::map<int64_t, Position> bases_;
};

/// Copies that the caller's later changes do not reach, and their size.
struct Keepsakes {
  Tensor operator()(const Tensor& x);
  Batch operator()(const Batch& batch) { return batch.repack((*this)(batch.unpack())); }

  template <class T>
  std::vector<T> operator()(std::vector<T> values) {
    for (T& value : values) value = (*this)(value);
    return values;
  }

  template <class T>
    requires std::is_trivially_copyable_v<T>
  T operator()(T value) const {
    return value;
  }

  int64_t bytes = 0;
};

/// `weights`, of which a tensor that reads differently the second time is an `Error`.
Weights pinned(Weights weights);

}  // namespace troupe::pipeline
