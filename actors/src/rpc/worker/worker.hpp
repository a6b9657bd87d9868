#pragma once

// Puts a worker together, for a real process or for a simulation.

#include <caf/behavior.hpp>

#include "rpc/calls/runtime.hpp"
#include "troupe/actors/status.hpp"

namespace troupe::rpc {

/// Throws an `InputError` for a setting that is out of range.
std::shared_ptr<Runtime> make_worker(const Options& options, std::shared_ptr<Platform> platform);

/// The handlers of the *agent*: the actor that takes in all that the other workers send.
caf::behavior agent_behavior(const std::shared_ptr<Runtime>& runtime);

/// The key of the random numbers of the worker's main thread.
uint64_t main_random_key(const Runtime& runtime);

WorkerReport describe_worker(Runtime& runtime, size_t most_actors = WorkerReport::most_actors);
/// What keeps this worker from being at rest; empty if nothing does.
std::string unfinished_work(Runtime& runtime);

}  // namespace troupe::rpc
