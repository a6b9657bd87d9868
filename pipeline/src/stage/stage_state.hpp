#pragma once

#include <map>
#include <set>

#include "partition/stage_weights.hpp"
#include "store/keeper.hpp"

namespace troupe::pipeline {

/// Every change to a stage's weights passes through this. It knows which version they are, and
/// which of them share their memory with the node's store. Only the stage's stream touches it.
class StageState {
 public:
  /// Both must outlive it.
  StageState(const Job& job, StageWeights& weights, Device device);

  void assign(const Assign& assign);
  /// Both return the tensors that could not be had.
  std::vector<int> adopt(const Withdrawal& withdrawal);
  std::vector<int> read(const ReadFiles& request);
  void label(Version version);
  /// Call it before the update, and also for a step that has none.
  void begin_step(uint64_t next_version);

  Deposit lend(const std::vector<StateKey>& keys);
  /// All that the stage holds of its version, for the store to own. No change may follow.
  /// A GPU's tensors must be copied into `host_bytes`. If they do not fit, the frozen ones are left
  /// out, or else all.
  Deposit leave(int64_t host_bytes);

 private:
  void before_change(int tensor);

  const Job* job_;
  StageWeights* weights_;
  Device device_;
  std::optional<Version> version_;
  std::set<int> assigned_;  // Since the label, so that they are of no version.
  std::map<int, std::weak_ptr<KeptTensor>> shared_;
};

}  // namespace troupe::pipeline
