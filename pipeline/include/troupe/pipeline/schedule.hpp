#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/actors/wire.hpp"

namespace troupe {

/// One pass of one partition over one microbatch.
struct Action {
  enum class Kind : uint8_t {
    forward,
    backward,         ///< Both of the next two at once.
    input_gradient,   ///< What the partition before is waiting for.
    weight_gradient,  ///< What nobody waits for, and so can fill a gap.
  };

  Kind kind = Kind::forward;
  int partition = 0;
  int microbatch = 0;

  friend auto operator<=>(const Action&, const Action&) = default;
  TROUPE_FIELDS(kind, partition, microbatch)
};

/// As "forward of microbatch 3 on partition 1".
std::string to_string(const Action& action);

/// The order of a step's work. Each partition does, for each microbatch, a forward and then either
/// a backward or an input gradient and a weight gradient. It takes the microbatches in order for
/// each of these, which keeps its sums the same under every schedule.
struct Schedule {
  std::vector<int> placement;                ///< The stage of each partition.
  std::vector<std::vector<Action>> actions;  ///< What each stage does, in order.
};

/// Whether a partition keeps only its input from the forward pass, and runs that again in backward.
enum class Recompute : uint8_t {
  never,
  except_last,  ///< Not for the last microbatch, whose backward comes soonest.
  always,
};

constexpr bool recomputes(Recompute mode, int microbatch, int microbatches) {
  return mode == Recompute::always ||
         (mode == Recompute::except_last && microbatch + 1 < microbatches);
}

/// Makes a schedule. Its placement must not depend on the number of microbatches.
using Scheduler = std::function<Schedule(int stages, int microbatches)>;

/// Each has a diagram in its source file. All take any number of microbatches.
namespace schedules {

Schedule gpipe(int stages, int microbatches);
Schedule one_f_one_b(int stages, int microbatches);
/// With `chunks` partitions per stage.
Scheduler interleaved(int chunks = 2);
Schedule zb_h1(int stages, int microbatches);
/// With two partitions per stage.
Schedule zb_v(int stages, int microbatches);
Scheduler zb_interleaved(int chunks = 2);
Scheduler breadth_first(int chunks = 2);

struct Named {
  std::string name;
  Scheduler scheduler;
};

/// Those above, as "1f1b", "gpipe", "zb-h1", "interleaved", "zb-v", "zb-interleaved" and
/// "breadth-first".
const std::vector<Named>& all();
/// Throws an `InputError` for any other name.
const Scheduler& find(std::string_view name);

}  // namespace schedules

/// Throws an `InputError` that explains a missing, repeated or misplaced action, or a deadlock.
void validate(const Schedule& schedule, int stages, int microbatches);

}  // namespace troupe

template <>
struct fmt::formatter<troupe::Action> : troupe::FormatAsString {};
