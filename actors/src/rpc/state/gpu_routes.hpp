#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "rpc/protocol/messages.hpp"

namespace troupe::rpc {

/// Which GPUs of other workers are known to reach this worker's, and whose loans this worker has
/// yet to read. Any thread may call it.
class GpuRoutes {
 public:
  enum class State : uint8_t { untried, tried, open };

  /// The route counts as tried from then on.
  State use(const GpuRoute& route) {
    const std::scoped_lock lock(mutex_);
    const auto [entry, is_new] = states_.try_emplace(route, State::tried);
    return is_new ? State::untried : entry->second;
  }

  void open(const GpuRoute& route) {
    const std::scoped_lock lock(mutex_);
    states_[route] = State::open;
  }

  /// `lender` must not leave until the result is dropped.
  std::shared_ptr<void> await_loans(WorkerId lender) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<void> token = unread_[lender].lock();
    if (!token) unread_[lender] = token = std::make_shared<char>();
    return token;
  }

  bool awaits_loans(WorkerId lender) {
    const std::scoped_lock lock(mutex_);
    return !unread_[lender].expired();
  }

 private:
  std::mutex mutex_;
  std::map<GpuRoute, State> states_;
  std::map<WorkerId, std::weak_ptr<void>> unread_;
};

}  // namespace troupe::rpc
