#pragma once

#include <vector>

#include "checkpoint/inbox.hpp"

namespace troupe::pipeline {

/// The driver's actor. It gives the cluster's workers their stages, and commands those.
///
/// Stages are numbered through all the replicas: with two of three stages, the second has 3 to 5.
class Coordinator : public Inbox {
 public:
  /// With fewer workers than replicas, some host several stages. Any that are left over stay idle.
  Coordinator(Cluster& cluster, const std::vector<Cluster::Worker>& workers, int replicas);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;
  ~Coordinator();

  const Job& job(int replica = 0) const { return jobs_[replica]; }
  int replicas() const { return job().replicas; }
  int stages() const { return static_cast<int>(job().workers.size()); }

  /// What each stage of a pipeline can count on in every replica. Also gives each its device.
  std::vector<Capacity> survey(const Devices& devices);
  /// Builds the stages, after a survey. `job`'s addresses, threads and devices are filled in here.
  void start(Job job);
  /// Ends the stages, and waits until they have freed their memory. Returns the nodes that are
  /// lost.
  std::vector<NodeLoss> stop();

  template <Message T>
  void tell_stages(const T& message) const {
    for (int stage = 0; stage < stages(); ++stage) tell(job().stage_address(stage), message);
  }

  /// Waits until the stages have done all that they were told. The answers are by stage.
  std::vector<Done> sync();
  /// Ends the epoch after a `StageError`, so that the stages can go on, unless that was fatal.
  void recover(bool drop_gradients);

 private:
  std::vector<Capacity> survey_cpus();
  std::vector<Capacity> survey_gpus(const Devices& devices);

  int places_;
  std::vector<Job> jobs_;  // By replica.
};

}  // namespace troupe::pipeline
