#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>

#include "partition/partition.hpp"
#include "partition/stage_weights.hpp"
#include "profile/profiler.hpp"
#include "protocol/messages.hpp"
#include "stage/replica_sum.hpp"
#include "stage/snapshot.hpp"
#include "stage/stage_state.hpp"
#include "stage/work_list.hpp"
#include "transfer/router.hpp"
#include "troupe/tensor/rounded_weights.hpp"

namespace troupe::pipeline {

/// What a stage's actors and the tasks on its streams share. Whichever ends last frees it.
class Stage : public std::enable_shared_from_this<Stage> {
 public:
  /// Only tasks on the compute stream touch this.
  struct Contents {
    std::map<int, Partition> partitions;
    std::optional<StageWeights> weights;
    std::optional<RoundedWeights> rounded_weights;  ///< On a GPU, in bf16.
    std::optional<StageState> state;
    nn::Observations observations;
  };

  /// An epoch that ends only when the stage does.
  static constexpr uint64_t lasting = UINT64_MAX - 1;

  Stage(Exchange& exchange, Job job, int index);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  ~Stage();

  Exchange& exchange() const { return *exchange_; }
  const Job& job() const { return job_; }
  int index() const { return index_; }
  Device device() const { return job_.mesh.devices[index_]; }
  const StreamPtr& compute_stream() const { return compute_; }
  Router& router() { return router_; }
  /// Null without replicas.
  ReplicaSum* replica_sum() const { return replica_sum_.get(); }
  Profiler& profiler() { return *profiler_; }
  Snapshot& snapshot() { return snapshot_; }
  /// Both answer from another stream, while the stage computes.
  void read_chunk(const ReadChunk& request);
  void write_shard(const WriteShard& request);
  /// Whether the stage has reported a step's gradients, and awaits the step's `Commit`.
  std::atomic<bool>& is_prepared() { return is_prepared_; }
  void tell_keeper(auto message) const {
    caf::anon_send(exchange_->find(keeper_name), std::move(message));
  }

  /// Called in a task: waits until every stream is idle, and forgets what went wrong on them.
  void drain() const;

  /// Links to the stages that this one exchanges tensors with, and builds its layers. It blocks, so
  /// it is the first task. Returns the model's wiring.
  Wiring build();

  /// A task that is skipped if `epoch` has ended by its turn. If it throws, the epoch ends, and the
  /// driver learns of it, with `what` in front of the cause.
  Stream::Task task(uint64_t epoch, std::function<std::string()> what,
                    std::function<void(Contents&)> work, bool fatal = false);

  /// Throws if `epoch` has ended.
  void expect_current(uint64_t epoch) const;
  /// Ends every epoch before this one.
  void advance(uint64_t epoch);
  /// Likewise, and calls off the transfers between GPUs and replicas, which makes other stages fail
  /// too.
  void abandon_before(uint64_t epoch);
  void cancel() { abandon_before(lasting + 1); }

  template <Message T>
  void reply(T message) const {
    exchange_->send(job_.driver, std::move(message));
  }

 private:
  void link(const Wiring& wiring) const;
  void dial(const Cluster::Worker& worker) const;

  Exchange* exchange_;
  Job job_;
  int index_;
  StreamPtr compute_;
  Router router_;
  std::atomic<uint64_t> oldest_epoch_ = 0;
  std::atomic<bool> is_prepared_ = false;
  Contents contents_;
  std::shared_ptr<Profiler> profiler_;
  Snapshot snapshot_;
  std::unique_ptr<ReplicaSum> replica_sum_;
};

/// From a partition actor to its stage's.
struct Offered : LocalMessage {
  uint64_t epoch = 0;
  Offer offer;
};

/// The host monitors the stage's actor, which is linked to those of its partitions. So if any of
/// them throws, they all end, and the host tells the driver why.
caf::actor spawn_stage(const std::shared_ptr<Stage>& stage);
caf::actor spawn_partition(const std::shared_ptr<Stage>& stage, const caf::actor& stage_actor,
                           const Wiring& wiring, int index);

/// The base of both kinds of actor.
class StageMember : public caf::event_based_actor {
 public:
  StageMember(caf::actor_config& config, std::shared_ptr<Stage> stage);
  void on_exit() override;

 protected:
  Stage& stage() const { return *stage_; }

 private:
  std::shared_ptr<Stage> stage_;
};

}  // namespace troupe::pipeline
