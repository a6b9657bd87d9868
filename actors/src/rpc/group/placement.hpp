#pragma once

#include <functional>
#include <optional>
#include <string>

#include "troupe/actors/rpc/group.hpp"

namespace troupe::rpc {

/// This process's place among the workers.
struct Placement {
  int rank = 0;
  int world_size = 1;
  HostPort rendezvous;
  bool starts_others = false;
};

/// The variables by which a worker that starts the others tells each its place.
inline constexpr auto rank_variable = "TROUPE_RANK";
inline constexpr auto world_size_variable = "TROUPE_WORLD_SIZE";
inline constexpr auto rendezvous_variable = "TROUPE_RENDEZVOUS";

using Environment = std::function<std::optional<std::string>(const char* name)>;
std::optional<std::string> process_environment(const char* name);

/// Takes each setting from `options`, or else from the launcher's variables. Throws an
/// `InputError`.
Placement find_placement(const Options& options, const Environment& environment);

}  // namespace troupe::rpc
