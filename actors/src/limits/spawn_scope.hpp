#pragma once

#include <caf/logger.hpp>

namespace troupe::actors {

/// A thread that makes an actor system or spawns an actor keeps a reference to CAF's logger, and
/// the system's destructor waits for every such reference. Within this scope a user's thread may do
/// so, and still not hold up the end of the node on another thread.
class [[nodiscard]] SpawnScope {
 public:
  SpawnScope() = default;
  SpawnScope(const SpawnScope&) = delete;
  SpawnScope& operator=(const SpawnScope&) = delete;

  ~SpawnScope() {
    if (!had_logger_) caf::logger::set_current_actor_system(nullptr);
  }

 private:
  bool had_logger_ = caf::logger::current_logger() != nullptr;
};

}  // namespace troupe::actors
