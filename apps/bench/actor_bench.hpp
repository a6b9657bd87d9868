#pragma once

#include <nlohmann/json.hpp>

namespace troupe::bench {

/// At the start of `main`.
void register_actors();
/// On rank 0 of three workers, which it restarts.
nlohmann::ordered_json measure_actors(int calls, int burst);

}  // namespace troupe::bench
