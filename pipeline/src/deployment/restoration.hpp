#pragma once

#include "deployment/state_map.hpp"
#include "deployment/upload.hpp"

namespace troupe::pipeline {

/// Where new stages can get one version of the run's state.
struct RestorePoint {
  Version version;
  StateMap nodes;
  /// What the open checkpoint holds, if it is of that version.
  std::vector<StateItem> items;
  std::vector<FileSpan> spans;
};

/// Fills new stages. Each tensor comes from the nearest place that has it:
///
/// 1. the stage's own node, from its store or its cache;
/// 2. another node;
/// 3. the checkpoint, if the stage sees its folder;
/// 4. the driver.
///
/// The last two serve one stage only, and any other gets the tensor from that one. The work goes in
/// rounds, each of which does all that can be done at once.
class Restoration {
 public:
  /// A tensor is on nodes that cannot send it, and nowhere else.
  struct Loss {
    std::string cause;
    NodeId from = 0, to = 0;  ///< The last link that failed, if any did.
  };

  /// `job` and `settings` must outlive it.
  Restoration(Outbox& out, const Job& job, const DriverSettings& settings, RestorePoint point);

  void receive(const Filled& reply);
  void receive(const StateSent& reply);
  void receive(const ReadDone& read);
  void receive(const Done& reply);
  void give_up_on(NodeId node);

  bool is_done() const { return is_done_; }
  std::exception_ptr error() const { return upload_ ? upload_->error() : nullptr; }
  const std::optional<Loss>& loss() const { return loss_; }
  const StateMap& nodes() const { return point_.nodes; }
  /// As "12 MiB stayed in place, and 3 MiB came from other nodes". Empty if the seed gave all.
  std::string summary() const;

 private:
  enum class Source : uint8_t { in_place, cache, other_nodes, checkpoint, driver };
  using TensorsByStage = std::map<int, std::vector<int>>;

  struct Round {
    TensorsByStage adoptions, file_reads;
    std::map<std::pair<NodeId, int>, std::vector<StateKey>> transfers;  // By sender and stage.
    std::vector<Upload::Item> uploads;
  };

  void go_on();
  void plan(int tensor, Round& round);
  void plan_loading(int tensor, int stage, Round& round);
  void begin(Round round);
  void mark_loaded(int tensor, int stage);
  void end_transfer(const StateSent& reply, NodeId from, const SendState& request);
  NodeId node_of(int stage) const { return job_->mesh.workers[stage].node; }

  Outbox* out_;
  const Job* job_;
  const DriverSettings* settings_;
  RestorePoint point_;
  std::map<int, std::vector<size_t>> in_checkpoint_;  // Each tensor's items.
  std::set<StateKey> cacheable_;

  std::map<int, std::vector<int>> unfilled_;  // Stages, by tensor.
  std::set<int> without_folder_;              // Stages that have failed to read a file.
  std::set<std::pair<NodeId, NodeId>> cuts_;
  std::set<std::pair<StateKey, NodeId>> transferred_;
  Loss last_failure_;

  // What the present round waits for.
  TensorsByStage adopting_, reading_;
  std::map<uint64_t, std::pair<NodeId, SendState>> sending_;  // With their senders, by id.
  std::optional<Upload> upload_;
  std::vector<std::pair<int, int>> uploading_;  // Tensors and stages.
  std::set<int> lending_;

  std::map<int, std::vector<StateKey>> to_lend_;  // By stage.
  std::map<Source, int64_t> bytes_;
  bool is_done_ = false;
  std::optional<Loss> loss_;
};

/// The stages of all the replicas that hold a copy of the tensor.
std::vector<int> holders_in(const Job& job, int tensor);

}  // namespace troupe::pipeline
