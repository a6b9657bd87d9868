#pragma once

#include <deque>
#include <map>

#include "events/events.hpp"

namespace troupe::pipeline {

/// What a job has learned of its nodes, from one deployment to the next.
struct Measurements {
  std::map<NodeId, double> speeds;  ///< From training itself. They overrule the survey's.
  std::map<std::pair<int, int>, LinkSpeed> links;  ///< By the places at the two ends.
};

/// Asks the nodes of a mesh for their speed, free memory and links, and gives each stage its
/// device.
class NodeSurvey {
 public:
  /// `mesh` and `known` must outlive it.
  NodeSurvey(Outbox& out, Mesh& mesh, Measurements& known, Devices devices, int threads,
             uint64_t epoch);

  void receive(const Surveyed& reply);
  bool is_done() const { return answered_ == mesh_->stages(); }

  /// Of one stage, with its share of what it has in common with others.
  Capacity capacity_of(int stage) const;
  /// The host memory that a stage has beside its `planned` bytes.
  int64_t spare_host_bytes(int stage, int64_t planned) const;
  /// What each position of the pipeline can count on in every replica.
  std::vector<Capacity> capacities() const;

 private:
  void ask_next_on(const std::string& host);
  int next_stage(int stage) const;
  std::pair<int, int> link_of(int stage) const;

  Outbox* out_;
  Mesh* mesh_;
  Measurements* known_;
  Devices devices_;
  Survey request_;
  std::map<std::string, std::deque<int>> unasked_;  // Stages, by host.
  std::vector<Surveyed> replies_;                   // By stage.
  double most_flops_ = 0;
  int answered_ = 0;
};

/// `stages` has the replicas' stages in turn. Each position gets the least of its replicas.
std::vector<Capacity> by_position(const std::vector<Capacity>& stages, const Mesh& mesh);

}  // namespace troupe::pipeline
