#pragma once

#include "checkpoint/store.hpp"
#include "driver/driver.hpp"

namespace troupe::pipeline {

/// To the driver's actor, from its caller and from its own threads.
struct ToDriver : LocalMessage {
  DriverEvent event;
};

struct ToCaller : LocalMessage {
  Notice notice;
};

/// Spawns the actor that feeds a `Driver` its events, and carries out its commands: on the network,
/// on a stream for the disk, on a thread for each dial, and by messages to `caller`. The cluster,
/// the spec and the store must outlive the actor. It fills in `settings.self`.
caf::actor spawn_driver(Cluster& cluster, const PipeSpec& spec, CheckpointStore& store,
                        DriverSettings settings, const caf::actor& caller);

}  // namespace troupe::pipeline
