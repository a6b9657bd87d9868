#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "model/inventory.hpp"

namespace troupe::pipeline {

/// Names the values that one tensor and its optimizer's state have at some time. Whatever has the
/// same key has the same bits, wherever it lies.
struct StateKey {
  uint64_t origin = 0;
  int tensor = 0;  ///< Its position in the inventory.

  friend auto operator<=>(const StateKey&, const StateKey&) = default;
  TROUPE_FIELDS(origin, tensor)
};

/// A run's state between two changes, which are steps and loads.
struct Version {
  /// The origin of a tensor that is still as the seed makes it, and so need never be sent.
  static constexpr uint64_t from_seed = 0;

  uint64_t id = 0;  ///< Unique among all drivers.
  int64_t steps = 0;
  /// By tensor: the id of the version that last changed it, or else a number that stands for the
  /// weight that the pipe was given.
  std::vector<uint64_t> origins;
  int64_t start = 0;  ///< As `DriverSettings::start`, of the last driver that has held it.

  TROUPE_FIELDS(id, steps, origins, start)

  StateKey key(int tensor) const { return {origins.at(tensor), tensor}; }
  bool has(const StateKey& wanted) const {
    return wanted.tensor < std::ssize(origins) && key(wanted.tensor) == wanted;
  }

  void take_step(uint64_t next_id, const Inventory& inventory) {
    id = next_id;
    ++steps;
    for (size_t i = 0; i < inventory.size(); ++i) {
      if (!is_frozen(inventory[i])) origins[i] = id;
    }
  }
};

}  // namespace troupe::pipeline
