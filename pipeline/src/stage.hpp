#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>

#include "agenda.hpp"
#include "messages.hpp"
#include "partition.hpp"
#include "stage_weights.hpp"

namespace troupe::pipeline {

/// What a stage's actors and the jobs on its stream share. Whichever ends last frees it.
class Stage : public std::enable_shared_from_this<Stage> {
 public:
  /// Only jobs on the compute stream touch this.
  struct Contents {
    std::map<int, Partition> partitions;
    std::optional<StageWeights> weights;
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
  const StreamPtr& compute_stream() const { return compute_; }
  /// Brings in tensors that another stage of this process owns, while the stage computes.
  const StreamPtr& copy_stream() const { return copy_; }

  /// Links to the stages that this one exchanges tensors with, and builds its layers. It blocks, so
  /// it is the first job. Returns the model's wiring.
  Wiring build();

  /// A job that is skipped if `epoch` has ended by its turn. If it throws, the epoch ends, and the
  /// coordinator learns of it, with `what` in front of the cause.
  Stream::Job task(uint64_t epoch, std::function<std::string()> what,
                   std::function<void(Contents&)> work, bool fatal = false);

  /// Ends every epoch before this one.
  void advance(uint64_t epoch);
  void cancel() { advance(lasting + 1); }
  /// Reports the exception that is being handled, and gives up.
  void fail();

  template <Message T>
  void reply(T message) const {
    exchange_->send(job_.coordinator, std::move(message));
  }

 private:
  void link(const Wiring& wiring) const;

  Exchange* exchange_;
  Job job_;
  int index_;
  StreamPtr compute_;
  StreamPtr copy_;
  std::atomic<uint64_t> oldest_epoch_ = 0;
  Contents contents_;
};

/// From a partition actor to its stage's.
struct Offered : LocalMessage {
  uint64_t epoch = 0;
  Offer offer;
};

void spawn_stage(const std::shared_ptr<Stage>& stage);
caf::actor spawn_partition(const std::shared_ptr<Stage>& stage, const caf::actor& supervisor,
                           const Wiring& wiring, int index);

/// The base of both: whatever a handler throws reaches the coordinator.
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
