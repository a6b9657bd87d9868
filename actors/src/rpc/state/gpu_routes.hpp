#pragma once

#include <map>
#include <mutex>

#include "rpc/protocol/messages.hpp"

namespace troupe::rpc {

/// Which GPUs of other workers are known to reach this worker's. Any thread may call it.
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

 private:
  std::mutex mutex_;
  std::map<GpuRoute, State> states_;
};

}  // namespace troupe::rpc
