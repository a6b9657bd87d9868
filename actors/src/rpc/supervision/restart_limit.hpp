#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "rpc/protocol/platform.hpp"
#include "troupe/actors/caf/supervisor.hpp"

namespace troupe::rpc {

/// Counts one child's recent failures.
class RestartLimit {
 public:
  /// How long to wait before the restart. Empty if there are to be no more.
  std::optional<Duration> note_failure(Time now, const SupervisorOptions& options) {
    const auto is_old = [&](Time failure) {
      return std::chrono::floor<Duration>(now - failure) >= options.within;
    };
    std::erase_if(failures_, is_old);
    const int earlier = static_cast<int>(failures_.size());
    if (earlier >= options.max_restarts) return std::nullopt;
    failures_.push_back(now);
    Duration delay = earlier == 0 ? Duration::zero() : options.backoff;
    for (int i = 1; i < earlier && delay < options.max_backoff; ++i) delay *= 2;
    return std::min(delay, options.max_backoff);
  }

 private:
  std::vector<Time> failures_;
};

}  // namespace troupe::rpc
