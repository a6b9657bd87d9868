#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "troupe/actors/rpc/future.hpp"

namespace troupe::rpc {

/// Why each of this worker's actors has ended or will end, by name. Any thread may call it.
class ActorEndings {
 public:
  /// Only this many of the actors that ended last are remembered.
  static constexpr size_t most_remembered = 10'000;

  /// Replaces the reason of any earlier actor with the same name.
  void add(const std::string& name, const Future<std::string>& reason) {
    const std::scoped_lock lock(mutex_);
    reasons_.insert_or_assign(name, reason);
  }

  void note_end(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    ++times_ended_[ended_.emplace_back(name)];
    if (ended_.size() <= most_remembered) return;
    const std::string& oldest = ended_.front();
    if (--times_ended_[oldest] == 0) {
      times_ended_.erase(oldest);
      const auto reason = reasons_.find(oldest);
      if (reason != reasons_.end() && reason->second.is_ready()) reasons_.erase(reason);
    }
    ended_.pop_front();
  }

  std::optional<Future<std::string>> find(const std::string& name) const {
    const std::scoped_lock lock(mutex_);
    const auto found = reasons_.find(name);
    return found == reasons_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  mutable std::mutex mutex_;
  std::map<std::string, Future<std::string>> reasons_;
  std::deque<std::string> ended_;
  std::map<std::string, int> times_ended_;  // How often each name occurs in `ended_`.
};

}  // namespace troupe::rpc
