#pragma once

#include <map>
#include <set>

#include "store/state_transfer.hpp"
#include "troupe/actors/status.hpp"

namespace troupe::pipeline {

/// One run's tensors in a node's memory; see protocol/state_messages.hpp.
class StateStore {
 public:
  /// Lists what is in memory, and belongs to `request.driver` from now on.
  StateListed claim(const ListState& request);
  const Address& driver() const { return driver_; }
  bool is_cacheable(const StateKey& key) const { return cacheable_.contains(key); }

  void add(const KeptTensors& tensors, const std::optional<Version>& version);
  /// Returns the tensors that the piece completes. Throws if its transfer has been called off.
  KeptTensors receive(const StatePiece& piece);
  /// Null for one that is not here.
  KeptTensors find(const std::vector<StateKey>& keys) const;
  void retain(const RetainState& request);

  /// Without its driver.
  KeptState summary() const;

 private:
  struct Entry {
    KeptPtr tensor;
    uint64_t transfer = 0;  // That brought it, if one has since the last claim.
  };

  Address driver_;
  uint64_t claimed_ = 0;  // The id of the `ListState` by which that driver has claimed the store.
  std::set<StateKey> cacheable_;
  std::map<StateKey, Entry> entries_;
  std::map<uint64_t, Version> versions_;
  std::map<uint64_t, KeptPtr> arriving_;  // By transfer.
};

}  // namespace troupe::pipeline
