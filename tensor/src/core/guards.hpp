#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "troupe/tensor/storage.hpp"

namespace troupe {

/// The state on the host that a graph's work has read, and that the graph is valid for.
///
/// A graph runs its work twice, and the guards watch the first run. What that run made or replaced
/// is gone after the second, so whatever is left existed before the work. Nothing is kept alive.
class Guards {
 public:
  /// Until it ends, what the calling thread reads is noted in `guards`, or nowhere if that is null.
  class [[nodiscard]] Scope {
   public:
    explicit Scope(Guards* guards) : outer_(std::exchange(open_, guards)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { open_ = outer_; }

   private:
    Guards* outer_;
  };

  /// The calling thread's, or null.
  static Guards* current() { return open_; }

  /// `token` is made here if it is null. Its owner drops it when it becomes something else, as a
  /// variable does that is given another tensor.
  void note_identity(std::shared_ptr<void>& token);
  /// The variable that owns `token` is about to hold the tensor `next` in place of `present`.
  void note_assignment(std::shared_ptr<void>& token, const void* present, const void* next);
  /// A setting that may change back, such as `requires_grad`. Call it before a change too.
  void note_switch(const std::shared_ptr<bool>& value);
  /// A tensor's count of moves to other memory.
  void note_moves(const std::shared_ptr<const uint64_t>& count);
  /// Adds one to such a count.
  static void count_move(uint64_t& count);
  /// Memory that replays do not reach, so that the work has used its values as constants.
  void note_constant(const std::shared_ptr<Storage>& storage);

  /// After a run of the work, which stands for no call: takes back its changes to the switches.
  void undo_switches();
  /// For a replay: makes those changes.
  void redo_switches() const;
  /// After the last run.
  void forget_temporaries();

  // Between the two runs, these tell what the first did to whatever still exists.
  bool has_assigned() const;
  bool has_overwritten_what_it_read() const;
  bool flips_switches() const;

  bool switches_match() const;
  bool has_moved() const;
  /// Whether something has changed for good.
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
  mutable uint64_t unmoved_at_ = 0;  // The count of all tensors' moves, when none was one of these.
  ByAddress<Storage, uint64_t> constants_;  // With their versions.
};

}  // namespace troupe
