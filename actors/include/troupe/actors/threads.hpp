#pragma once

// Troupe's own, and not part of the compatibility promise.

#include <functional>

namespace troupe::detail {

/// Calls `spawn`, which starts a detached actor. CAF would wait for ever for an actor that got no
/// thread, so this first throws an `Error` that names the limit if there is no room for one.
void spawn_with_thread(const std::function<void()>& spawn);

}  // namespace troupe::detail
