#pragma once

#include <set>

#include "events/events.hpp"
#include "model.hpp"
#include "world.hpp"

namespace troupe::simulator {

using pipeline::DriverEvent;
using pipeline::StateKey;

/// The stores and caches of all machines, the driver's included. They keep to
/// protocol/state_messages.hpp, and throw a `Violation` if one key ever stands for two values.
class Stores {
 public:
  using Report = std::function<void(int machine, NodeId driver, DriverEvent)>;
  using Tensors = std::map<StateKey, Parameter>;

  Stores(World& world, int machines, Report report);

  void list(int machine, const pipeline::ListState& request);
  void release(int machine, const pipeline::ReleaseState& request);
  void retain(int machine, const pipeline::RetainState& request);
  void send(int machine, const pipeline::SendState& request);
  void add(int machine, uint64_t run, const Tensors& tensors,
           const std::optional<pipeline::Version>& version = {}, uint64_t transfer = 0);
  /// Those of `keys` that the machine has, in memory or in its cache.
  Tensors find(int machine, uint64_t run, const std::vector<StateKey>& keys);

  /// The machine's link to `peer` has ended.
  void lose(int machine, NodeId peer);
  /// The machine's process has ended. Its cache stays.
  void clear(int machine);
  /// The damage shows only when a weight is read.
  void damage_cache(int machine);
  /// The drivers that still need the machine's stores.
  std::vector<NodeId> drivers(int machine) const;
  size_t tensors_on(int machine) const;

  int64_t tensors_sent = 0;

 private:
  struct Store {
    Address driver;
    uint64_t claimed = 0, orphaning = 0;
    std::set<StateKey> cacheable;
    std::map<StateKey, std::pair<Parameter, uint64_t>> tensors;  // With their transfers.
    std::map<uint64_t, pipeline::Version> versions;
  };

  struct Machine {
    std::map<uint64_t, Store> stores;                      // By run.
    std::map<uint64_t, std::optional<Parameter>> cache;    // By origin; empty where damaged.
    std::multimap<NodeId, std::function<void()>> sending;  // What to do if the receiver is lost.
  };

  Store* store_of(int machine, uint64_t run);
  void orphan(int machine, uint64_t run);
  void transfer(int machine, const pipeline::SendState& request);

  World* world_;
  Report report_;
  std::vector<Machine> machines_;
  Tensors seen_;
  uint64_t orphanings_ = 0;
};

}  // namespace troupe::simulator
