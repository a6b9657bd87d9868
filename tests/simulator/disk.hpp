#pragma once

#include <map>
#include <optional>

#include "events/events.hpp"

namespace troupe::simulator {

/// The driver's disk. It keeps to checkpoint/disk_commands.hpp, and outlives the driver. A
/// checksum here is the value itself, so that stages can write and read shards by their checksums.
struct Disk {
  struct Checkpoint {
    int64_t steps = 0;
    std::vector<pipeline::StateItem> items, sourced;
    std::vector<int64_t> values;  ///< By item. In a draft, those that are missing are -1.
    std::vector<std::string> shards;
    bool is_damaged = false;
  };

  pipeline::DriverEvent perform(const pipeline::DiskCommand& command);
  /// Null if there is none.
  const Checkpoint* newest_whole() const;

  std::map<int64_t, Checkpoint> checkpoints;  ///< By step.
  std::optional<Checkpoint> draft, open;
  int fillers = 0;  ///< While there is any, the disk is full.
};

}  // namespace troupe::simulator
