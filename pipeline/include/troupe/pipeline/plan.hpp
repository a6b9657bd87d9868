#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "troupe/pipeline/model.hpp"
#include "troupe/pipeline/simulate.hpp"

namespace troupe {

/// One cost per layer: from `LayerSpec::cost`, where a layer gives it; from its number of
/// parameters; or timed here, one layer at a time, on a microbatch like those that will come.
/// Only the last knows the activations' sizes. The first two count multiplications per row, such
/// as a token. They leave out the optimizer unless they are told how many `rows` a microbatch has.
/// `stored` is not read: its types tell how stages on the CPU will hold the frozen weights.
std::vector<Cost> estimated_costs(const Model& model, int64_t rows = 0, const Weights& stored = {});
std::vector<Cost> parameter_costs(const Model& model, int64_t rows = 0, const Weights& stored = {});
std::vector<Cost> measured_costs(const Model& model, const Batch& microbatch, int threads = 1,
                                 const Weights& stored = {});

struct LinkSpeed {
  double latency = 0;                                          ///< Seconds, one way.
  double bandwidth = std::numeric_limits<double>::infinity();  ///< Bytes per second.

  TROUPE_FIELDS(latency, bandwidth)
};

/// What one stage has to work with.
struct Capacity {
  double speed = 1;
  int64_t bytes = std::numeric_limits<int64_t>::max();
  double flops = 0;  ///< Per second, of a stage whose speed is 1; 0 if that is not known.
  LinkSpeed link;    ///< To the next stage, and from the last to the first.

  TROUPE_FIELDS(speed, bytes, flops, link)
};

/// How many layers each partition gets, given one capacity per partition. No other split that fits
/// in memory has a faster slowest partition. Throws an `InputError` if none fits.
std::vector<int> balance(const std::vector<Cost>& layers, const std::vector<Capacity>& partitions);

/// What is fixed beforehand. The planner chooses the rest.
struct PlanOptions {
  int microbatches = 8;
  Scheduler schedule;        ///< By default the built-in one that is fastest in simulation.
  std::vector<int> balance;  ///< Layers per partition.
  Recompute recompute = Recompute::never;
};

struct Plan {
  std::string schedule_name;  ///< "custom" for one that is not built in.
  Scheduler schedule;
  std::vector<int> placement;
  std::vector<int> balance;
  Timeline timeline;
};

/// Starts from `balance`, and moves the cuts for as long as that shortens the simulated step.
/// Where nothing fits in memory, it gives the plan that comes closest.
Plan make_plan(const std::vector<Cost>& layers, const std::vector<Capacity>& stages,
               const PlanOptions& options);

}  // namespace troupe
