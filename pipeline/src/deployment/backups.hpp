#pragma once

#include <array>

#include "deployment/state_map.hpp"
#include "deployment/survey.hpp"

namespace troupe::pipeline {

/// Copies the stages' state to other nodes' memory, as often as that costs a twentieth of the time.
///
/// A node may die while a backup is on its way, so the one before stays until all of the new one
/// has arrived. A stage's node also keeps a copy of its own, in case the holder is the one to die.
/// The driver is the holder for local nodes and for a lone one, and then one copy is enough.
class Backups {
 public:
  /// There are none if every layer has replicas on two nodes, or if they do not fit. The stages
  /// hold `version`. All but `survey` and `plan` must outlive it.
  Backups(Outbox& out, const Job& job, const DriverSettings& settings, const NodeSurvey& survey,
          const Plan& plan, const Version& version);

  /// Once the stages are filled from `nodes`: frees there what is no backup, and begins one.
  void begin_from(const Version& version, const StateMap& nodes);
  /// Begins a backup of the stages' new version, if one is due.
  void after_change(const Version& version);
  void receive(const StateSent& reply);

  /// While backups keep up with the steps, the next update waits for the last backup. That is what
  /// bounds a loss to one step.
  bool holds_back_update() const { return !awaited_.empty() && keeps_up_; }
  /// The ids of the versions that are backed up, or on their way.
  std::set<uint64_t> versions() const;

 private:
  /// One stage of the first replica.
  struct Source {
    int stage = 0;
    Cluster::Worker holder;
    std::vector<int> tensors;
    LinkSpeed link;
    std::set<StateKey> at_holder;
  };

  bool fits(const NodeSurvey& survey, const Plan& plan, const Version& version) const;
  bool keeps_own_copy(const Source& source) const { return source.holder.node != out_->self.node; }
  std::vector<StateKey> keys_of(const Source& source, const Version& version) const;
  double cost() const;
  void begin(const Version& version);
  void retain_only(const std::optional<Version>& version);

  Outbox* out_;
  const Job* job_;
  const DriverSettings* settings_;
  std::vector<Source> sources_;
  double most_bytes_ = 0;  // That one stage sends after a step.
  double least_speed_ = 1;

  std::optional<Version> complete_, pending_;
  std::set<uint64_t> awaited_;  // Transfers.
  bool keeps_up_ = false;
  double last_change_ = 0, last_begun_ = 0, paused_until_ = 0;
  std::array<double, 2> last_seconds_{};
};

}  // namespace troupe::pipeline
