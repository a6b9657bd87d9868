#pragma once

#include "store/state_transfer.hpp"

namespace troupe::pipeline {

/// From a stage to its node's keeper: tensors for the run's store.
struct Deposit : LocalMessage {
  uint64_t run = 0;
  KeptTensors tensors;
  std::optional<Version> version;
};

/// From the keeper to a stage, for `AdoptState`. A null tensor may be in the cache.
struct Withdrawal : LocalMessage {
  KeptTensors tensors;
  std::shared_ptr<const WeightCache> cache;
};

/// Registers the actor that owns a node's stores and its cache, and its messages. Call it once.
void register_keeper();

}  // namespace troupe::pipeline
