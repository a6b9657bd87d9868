#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "troupe/tensor/storage.hpp"

namespace troupe {

/// Tracks the host state that a graph's work has read: tensor variables, modules, settings, and
/// memory on other devices. The graph is valid only while that state is unchanged.
///
/// A graph runs its work twice, and the guards watch the first run, the warm-up. Whatever the
/// warm-up made or replaced is gone after the second run, so whatever is left existed before the
/// work. The guards hold only weak pointers, and keep nothing alive.
class Guards {
 public:
  /// Until the scope ends, what the calling thread reads is noted in `guards`, or nowhere if that
  /// is null.
  class [[nodiscard]] Scope {
   public:
    explicit Scope(Guards* guards) : outer_(std::exchange(open_, guards)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { open_ = outer_; }

   private:
    Guards* outer_;
  };

  /// The calling thread's guards, or null.
  static Guards* current() { return open_; }

  /// Notes that the work has read the variable or module that owns `token`, which is created here
  /// if it is null. The owner drops its token when it changes, as when a variable is assigned
  /// another tensor.
  void note_identity(std::shared_ptr<void>& token);
  /// The variable that owns `token` is about to hold the tensor `next` in place of `present`.
  void note_assignment(std::shared_ptr<void>& token, const void* present, const void* next);
  /// Notes a *switch*: a boolean setting that may change and change back, such as `requires_grad`.
  /// Call it before reading the switch, and before changing it.
  void note_switch(const std::shared_ptr<bool>& value);
  /// Notes a tensor's counter of moves to other memory, as by `set_data`.
  void note_moves(const std::shared_ptr<const uint64_t>& count);
  /// Adds one to such a count.
  static void count_move(uint64_t& count);
  /// Notes memory that replays do not read, so that its values are constants in the graph.
  void note_constant(const std::shared_ptr<Storage>& storage);

  /// Takes back the changes that a run of the work made to the switches, since a warm-up or a
  /// capture must not count as a call.
  void undo_switches();
  /// Applies the work's changes to the switches, for a replay.
  void redo_switches() const;
  /// Call this after the last run, to drop the notes on objects that no longer exist.
  void forget_temporaries();

  // Between the two runs, these tell what the warm-up did to the objects that still exist.
  bool has_assigned() const;
  bool has_overwritten_what_it_read() const;
  bool flips_switches() const;

  bool switches_match() const;
  bool has_moved() const;
  /// Whether anything that the work read has changed for good.
  bool has_lapsed() const;

 private:
  template <class T, class Value>
  using ByAddress = std::map<const void*, std::pair<std::weak_ptr<T>, Value>>;

  struct Switch {
    bool before, after;
  };

  struct Assignment {
    const void* first;
    const void* last;
    bool was_read;
  };

  static inline thread_local Guards* open_ = nullptr;

  std::map<const void*, std::weak_ptr<void>> identities_;
  ByAddress<void, Assignment> assignments_;
  ByAddress<bool, Switch> switches_;
  ByAddress<const uint64_t, uint64_t> moves_;
  // The global count of moves when `has_moved` last found none, which lets it skip the search.
  mutable uint64_t unmoved_at_ = 0;
  ByAddress<Storage, uint64_t> constants_;  // With their versions.
};

}  // namespace troupe
