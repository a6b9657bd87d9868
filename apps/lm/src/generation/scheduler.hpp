#pragma once

#include <deque>
#include <map>
#include <span>

#include "generation/page_allocator.hpp"
#include "sampling/group.hpp"
#include "troupe/lm/generator.hpp"

namespace troupe::lm {

/// Decides which tokens go into each pass, and where their keys and values lie. It computes
/// nothing, and knows no pipe.
///
///              ┌──────────┐  group 1  ┌─────────┐  group 0  ┌─────────┐
///     add ───▶ │ scheduler│ ────────▶ │ stage 0 │ ────────▶ │ stage 1 │ ──┐
///              └──────────┘           └─────────┘           └─────────┘   │
///                    ▲───────────────────── drawn tokens ─────────────────┘
///
/// Every stage runs the groups in the order in which they were sent. So a page may be shared as
/// soon as its tokens are sent, and given to another sequence while its last reader is still in
/// flight.
///
/// When pages run out, the finished sequences lose theirs first, and then the youngest running
/// ones, which compute their tokens again later. So the oldest sequence always goes on.
class SequenceScheduler {
 public:
  struct Limits {
    int64_t sequences = 0;
    int64_t pages = 0;
    int64_t pages_alone = 0;  ///< What one sequence may have beyond that, while all others wait.
    int64_t positions = 0;
    int64_t short_context = 0;  ///< As in `ModelConfig`.
    /// False for a model with recurrent layers, whose state cannot go back to a prefix.
    bool shares_prefixes = true;
    /// A long prompt comes in pieces of this many tokens, so that other sequences go on meanwhile.
    int64_t group_tokens = 256;

    int64_t context() const;
  };

  struct Pass {
    Ids ids;
    Group group;
  };

  explicit SequenceScheduler(const Limits& limits)
      : limits_(limits), allocator_(limits.pages, std::max(limits.pages, limits.pages_alone)) {}

  uint64_t add(Request request);
  void cancel(uint64_t id);
  bool is_idle() const { return sequences_.empty() && finished_at_once_.empty(); }

  /// Empty if `stages` groups are in flight, or no sequence is ready.
  std::optional<Pass> next_pass(int64_t stages);
  /// Takes what the head has drawn for the oldest group in flight.
  std::vector<Update> receive(const Ids& tokens);
  /// The news of the requests that asked for no token.
  std::vector<Update> take_empty_texts() { return std::exchange(finished_at_once_, {}); }
  /// The stages have lost their caches, and the groups in flight.
  void forget_cache();

 private:
  /// Tokens whose keys and values are in the cache, or on their way there.
  struct Cached {
    Ids ids;
    bool is_long = false;  // Whether they were rotated for a text past the short context.
    std::vector<PageAllocator::Page> pages;
  };

  struct Sequence {
    Request request;  // Its prompt grows by the drawn tokens.
    int64_t drawn = 0, reused = 0;
    std::optional<int64_t> slot;
    bool awaits_token = false;
    Cached cached;

    /// The tokens that the model sees.
    std::span<const int64_t> visible() const;
  };

  using Sequences = std::map<uint64_t, Sequence>;  // From the oldest.

  bool is_long(std::span<const int64_t> text) const;
  /// The end of the sequences that may run.
  Sequences::iterator running_end();
  Cached longest_prefix(std::span<const int64_t> text);
  bool find_pages(Sequences::iterator sequence);
  Segment next_segment(Sequence& sequence, Ids& ids);
  int64_t free_slot();
  Update take_token(Sequences::iterator entry, int64_t token);
  void retire(Sequences::iterator sequence);

  Limits limits_;
  PageAllocator allocator_;
  uint64_t last_id_ = 0;
  Sequences sequences_;
  std::deque<Cached> recent_;                    // Of finished sequences, from the oldest.
  std::deque<std::vector<uint64_t>> in_flight_;  // For each group, the sequences that draw in it.
  std::vector<Update> finished_at_once_;
};

}  // namespace troupe::lm
