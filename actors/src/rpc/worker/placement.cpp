#include "rpc/worker/placement.hpp"

#include "rpc/protocol/group_messages.hpp"

namespace troupe::rpc {

Placement find_placement(const Options& options, const Environment& environment) {
  std::optional<int> size = options.world_size;
  std::optional<HostPort> rendezvous = options.rendezvous;
  if (options.is_extra) {
    if (options.rank || !rendezvous || rendezvous->port == 0)
      throw InputError(
          "a worker that joins a running group takes the address of rank 0, and no rank");
    return {Enlist::any_rank, 0, *rendezvous};
  }
  // Rank 0 gives its own workers their ranks, whatever arguments they share with it.
  const bool was_started = environment(rank_variable).has_value();
  std::optional<int> rank = options.rank;

  if (const std::optional<Launch> launch = find_launch(environment)) {
    if (!rank && size && *size != launch->size) {
      throw InputError("the world size is {}, but {} is {}", *size, launch->size_variable,
                       launch->size);
    }
    if (!rank || was_started) rank = launch->rank;
    if (!size) size = launch->size;
  }
  if (const auto given = environment(rendezvous_variable)) rendezvous = HostPort::parse(*given);
  if (rank && !rendezvous) {
    if (const auto found = find_rendezvous(environment); !found.empty()) rendezvous = found.front();
  }

  if (rank && !size) throw InputError("--rank needs --world-size");
  const Placement place{rank.value_or(0), size.value_or(options.workers),
                        rendezvous.value_or(HostPort()), !rank};
  if (place.world_size < 1 || place.world_size > max_workers) {
    throw InputError("the world size is {}, but must be from 1 to {}", place.world_size,
                     max_workers);
  }
  if (place.rank < 0 || (place.rank >= place.world_size && !was_started)) {
    throw InputError("the rank is {}, but with {} workers it must be from 0 to {}", place.rank,
                     place.world_size, place.world_size - 1);
  }
  if (rank && place.world_size > 1 && place.rendezvous.port == 0) {
    throw InputError(
        "the workers need a place to meet; give them all --rendezvous HOST:PORT, with "
        "the host of rank 0 and a free port");
  }
  return place;
}

}  // namespace troupe::rpc
