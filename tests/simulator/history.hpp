#pragma once

#include <array>

#include "simulation.hpp"

namespace troupe::simulator {

enum class Fault : uint8_t {
  kill,
  freeze,
  cut_link,
  cut_one_way,
  cut_from_peers,
  cut_groups,
  cut_from_driver,
  outage,
  slow,
  terminate,
  rival,
  layer_throws,
  fill_disk,
  stall_disk,
  damage,
  kill_driver,
  join,
  unlist,
  throttle,
  damage_cache,
  signal,
  preempt,
};

constexpr int fault_kinds = static_cast<int>(Fault::preempt) + 1;
constexpr int driver_states = static_cast<int>(Driver::State::failed) + 1;

/// What some histories have had in them.
struct Coverage {
  std::array<int, fault_kinds> by_kind{};
  std::array<int, driver_states> by_state{};  ///< The driver's, when the fault struck.
  int most_nodes = 0;
  int attachments = 0, moves = 0;
};

/// Runs a job whose cluster, workload and faults all follow from the seed. Faults may last for
/// ever, but never among a core of nodes that can hold the model. Returns the simulation's digest.
int64_t run_history(uint64_t seed, Coverage& coverage);

}  // namespace troupe::simulator
