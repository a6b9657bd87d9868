#pragma once

#include <map>
#include <set>

#include "driver/survey.hpp"
#include "model/loss_sum.hpp"
#include "planning/pipe_spec.hpp"

namespace troupe::pipeline {

/// A pipe's stages on one mesh, from their start to their stop. It turns one operation at a time
/// into messages, and the stages' answers into an outcome.
///
///     surveying ─▶ starting ─▶ idle ─▶ running ─▶ deciding ─▶ idle
///                               ├────▶ loading ─────────────▶ idle
///                               │         a layer throws ─▶ resetting ─▶ idle
///                               └─ from any phase ─▶ stopping
///
/// An operation is one round trip: all of its commands go out at once, and then answers are
/// counted.
class Deployment {
 public:
  enum class Phase : uint8_t {
    surveying,
    starting,
    idle,
    loading,
    running,
    deciding,
    resetting,
    stopping
  };

  /// The stages begin with `steps` taken, and with the state of `restore`, or else from the seed.
  /// `is_whole_cluster` is as for `PipeSpec::plan`. The first outcome says that they are ready.
  Deployment(Outbox& out, const PipeSpec& spec, Mesh mesh, bool is_whole_cluster, int64_t steps,
             std::optional<LoadState> restore);
  Deployment(const Deployment&) = delete;
  Deployment& operator=(const Deployment&) = delete;

  /// Goes on from a finished survey. Throws if no plan fits.
  void start();
  /// Call it when idle. A `DropForward` has no outcome, and may come at any time.
  void begin(const Operation& operation);
  /// Call it when deciding: has the stages update their weights.
  void commit();
  std::optional<Outcome> take_outcome() { return std::exchange(outcome_, {}); }

  void stop();
  /// The node's stages will never say that they have stopped.
  void give_up_on(NodeId node);

  void receive(const Surveyed& reply);
  void receive(const Done& reply);
  void receive(const Activations& reply);
  void receive(const Gradients& reply);
  void receive(Measured reply);
  void receive(const Time& reply);
  void receive(const Fetched& reply);
  void receive(const Stopped& reply);
  void receive(const ReadDone& read);
  /// Ends the operation with a `StageError`, and resets the stages. Returns false if they cannot
  /// go on after this failure.
  bool reset_after(const Failure& failure);

  Phase phase() const { return phase_; }
  bool is_surveyed() const { return phase_ == Phase::surveying && survey_.is_done(); }
  bool has_stopped() const { return live_stages_.empty(); }
  /// Whether a message of this epoch is from these stages, and not from earlier ones.
  bool owns(uint64_t epoch) const { return epoch >= job_.epoch; }
  bool has_gradients() const { return pending_.microbatches > 0; }
  int64_t steps() const { return steps_; }
  const Job& job() const { return job_; }
  const Plan& plan() const { return plan_; }

 private:
  /// One replica's part of a batch.
  struct Share {
    Pass pass;
    int first = 0;  ///< Its first microbatch's place in the batch.
  };

  /// What has been gathered for the coming step.
  struct Pending {
    LossSum loss_sum;
    int microbatches = 0;
    bool from_loss = false;
    bool from_caller = false;
  };

  /// The operation that is under way.
  struct Round {
    Effect effect = Effect::none;
    size_t awaited = 0;
    Outcome outcome;
    std::vector<Share> shares;
    std::vector<Tensors> input_gradients;  // By microbatch.
    std::optional<double> lr;
    std::vector<double> squared_norms;  // By tensor.
    LoadState load;
    size_t loaded = 0;
    int64_t loaded_rows = 0;  // Of the next item.
    int64_t unconfirmed_bytes = 0;
    uint64_t read_id = 0;
  };

  /// How far a stage's clock is ahead of the driver's, give or take `error` at the time `measured`.
  struct ClockOffset {
    double seconds = 0, error = INFINITY, measured = 0;
  };

  void tell_stages(const decltype(SendMessage::message)& message);
  void ask_stages(const decltype(SendMessage::message)& message);
  bool is_awaited(uint64_t epoch) const { return epoch == epoch_ && round_.awaited > 0; }
  void count_answer();
  void finish();
  void load_next();
  void ask_time();

  // In deployment_passes.cpp.
  void run(const RunBatch& batch);
  void run(const RunBackward& backward);
  void measure(std::optional<double> lr);
  void add_losses();
  std::vector<Share> deal(Pass pass, int microbatches);
  void send_schedule(const Pass& pass, const Schedule& schedule);
  const Schedule& training_schedule(int microbatches);

  Outbox* out_;
  const PipeSpec* spec_;
  Job job_;  // The first replica's.
  bool is_whole_cluster_;
  NodeSurvey survey_;
  std::vector<Job> jobs_;  // By replica.
  Plan plan_;
  std::map<int, Schedule> schedules_;  // By number of microbatches.
  std::set<int> live_stages_;

  Phase phase_ = Phase::surveying;
  uint64_t epoch_ = job_.epoch;
  int64_t steps_;
  uint64_t passes_ = 0;
  std::map<uint64_t, std::vector<Share>> open_forwards_;  // By ticket.
  Pending pending_;
  Round round_;
  std::optional<Outcome> outcome_;
  std::vector<ClockOffset> clocks_;  // By stage.
  double clocks_due_ = 0;
};

}  // namespace troupe::pipeline
