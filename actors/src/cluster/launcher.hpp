#pragma once

// The variables that torchrun, mpirun and srun set for the processes that they start.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "troupe/actors/address.hpp"
#include "troupe/actors/launcher.hpp"

namespace troupe {

using Environment = std::function<std::optional<std::string>(const char* name)>;
std::optional<std::string> process_environment(const char* name);

/// The variables by which an RPC worker that starts the others tells each its place.
inline constexpr auto rank_variable = "TROUPE_RANK";
inline constexpr auto world_size_variable = "TROUPE_WORLD_SIZE";
inline constexpr auto rendezvous_variable = "TROUPE_RENDEZVOUS";

/// This process's place among those that a launcher has started.
struct Launch {
  int rank = 0;
  int size = 1;
  std::string size_variable;  ///< For messages.
};

/// Both throw an `InputError` for a variable that is not a number.
std::optional<Launch> find_launch(const Environment& environment);
/// Where rank 0 is to listen: one port, at each address that its machine may have. Empty if the
/// variables do not tell.
std::vector<HostPort> find_rendezvous(const Environment& environment);

}  // namespace troupe
