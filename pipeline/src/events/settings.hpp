#pragma once

#include <set>

#include "events/events.hpp"

namespace troupe::pipeline {

struct DriverSettings {
  Address self;
  std::vector<Cluster::Worker> places;      ///< Every place of the cluster.
  std::vector<Cluster::Worker> in_service;  ///< The places whose nodes are linked.
  int replicas = 1;
  double patience = 10;  ///< In seconds.
  RecoveryOptions recovery;
  std::filesystem::path folder;                    ///< For checkpoints; empty for none.
  std::filesystem::path absolute_folder = folder;  ///< The same, for the nodes.
  int64_t checkpoint_every = 0;
  int64_t steps = 0;     ///< Taken before this pipe was made.
  bool resumes = false;  ///< The folder has a checkpoint of those steps to start from.
  /// The weights that the pipe was given, and the frozen ones among them that checkpoints refer to.
  std::shared_ptr<const Weights> source;
  std::set<std::string> sourced;
  /// By tensor, as in `Version`: what stands for the weight in `source`, where the run takes it
  /// from there, and otherwise `Version::from_seed`.
  std::vector<uint64_t> source_origins;
  std::vector<StateKey> cacheable;  ///< Those of them that are checksums of frozen weights.

  uint64_t run = 0;         ///< As in `Job`.
  bool may_attach = false;  ///< The nodes may have kept a later state of the run than `steps`.
  /// Counts the run's drivers. State from before the last one is of no use, since that driver has
  /// gone on without it, maybe under other settings.
  int64_t start = 0;
  bool is_elastic = false;  ///< Nodes that get no layer are spares, even at the start.
  int64_t free_bytes = 0;   ///< Of the driver's machine; 0 if that is not known.

  /// Whether the seed or `source` can give that tensor again, so that no node need keep it.
  bool can_remake(const StateKey& key) const {
    return key.origin == Version::from_seed || key.origin == source_origins[key.tensor];
  }
};

}  // namespace troupe::pipeline
