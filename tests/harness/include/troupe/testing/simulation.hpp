#pragma once

// Runs an actor app in one process, in virtual time, with faults that a seed decides:
//
//     test::Simulation simulation({.seed = seed, .workers = 4, .faults = {.crashes = 3, .kills =
//     2}}); const test::SimulationResult result = simulation.run([] {
//       if (rpc::self().rank == 0) train();
//     });
//
// The workers are the real ones; their links, threads and clock are simulated. Only one thread runs
// at a time, so a seed always gives the same history. For that the app must wait only for futures
// and `rpc::barrier`, hold no lock while it waits, and start no thread. The workers share the
// process's static variables.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "troupe/actors/rpc.hpp"
#include "troupe/actors/status.hpp"

namespace troupe::test {

/// How many faults of each kind strike, at random moments. Rank 0 is spared.
struct Faults {
  int crashes = 0;     ///< A supervised actor is killed.
  int kills = 0;       ///< A worker's process is killed, and some of its last messages are lost.
  int isolations = 0;  ///< A worker runs on, but all its links fall silent.
  int cuts = 0;        ///< The link between two workers falls silent.
  /// From when the workers have met.
  rpc::Duration within = std::chrono::seconds(1);
};

struct SimulationOptions {
  uint64_t seed = 0;
  int workers = 3;
  Faults faults;
  /// A message takes up to this long. An actor's turn takes up to a tenth of it.
  rpc::Duration latency = std::chrono::milliseconds(2);
  /// An app that has not ended by then counts as stuck.
  rpc::Duration time_limit = std::chrono::hours(1);
  /// For every worker. Rank 0 starts the others, and so restarts them.
  rpc::Options worker_options{.restarts = 1000};
};

struct SimulationResult {
  std::vector<std::string> failures;  ///< What `join` returns on rank 0.
  std::vector<std::string> log;  ///< The faults, and what the workers have reported, with times.
  rpc::Duration time{};
};

class Simulation {
 public:
  explicit Simulation(SimulationOptions options);
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  ~Simulation();

  /// Every worker runs `work` and joins, as under `rpc::run`. Throws what `work` throws on rank 0.
  /// If the app is stuck, throws an `Error` with the seed, the log, and what each worker waits for.
  /// A simulation runs once.
  SimulationResult run(const std::function<void()>& work);

  // For `work` and the actors to call.

  void kill(int rank);
  void isolate(int rank);
  void cut(int rank, int other);
  /// Starts a worker by hand, for a rank whose worker is lost.
  void start(int rank);
  /// Each running worker with all its actors, whether or not the others can reach it.
  std::vector<WorkerReport> status() const;

 private:
  class World;
  std::unique_ptr<World> world_;
};

}  // namespace troupe::test
