#pragma once

#include "driver/events.hpp"

namespace troupe::pipeline {

/// Asks the nodes of a mesh for their speed and free memory, and gives each stage its device.
class NodeSurvey {
 public:
  /// `mesh` must outlive it.
  NodeSurvey(Outbox& out, Mesh& mesh, const Devices& devices, int threads, uint64_t epoch);

  void receive(const Surveyed& reply);
  bool is_done() const { return answered_ == mesh_->stages(); }
  /// What each position of the pipeline can count on in every replica.
  std::vector<Capacity> capacities() const;

 private:
  void ask(int stage);

  Outbox* out_;
  Mesh* mesh_;
  Devices devices_;
  Survey request_;
  std::vector<Capacity> measured_;  // By stage.
  int answered_ = 0;
};

}  // namespace troupe::pipeline
