#pragma once

#include <map>
#include <set>

#include "deployment/backups.hpp"
#include "deployment/restoration.hpp"
#include "deployment/speed_monitor.hpp"
#include "model/loss_sum.hpp"
#include "planning/pipe_spec.hpp"

namespace troupe::pipeline {

/// A pipe's stages on one mesh, from their start to their stop. It turns one operation at a time
/// into messages, and the stages' answers into an outcome.
///
///     surveying ─▶ planned ─▶ starting ─▶ restoring ─▶ idle ─▶ running ─▶ deciding ─▶ idle
///                                                       ├────▶ loading ─────────────▶ idle
///                                                       │  a layer throws ─▶ resetting ─▶ idle
///                                                       └─ from any phase ─▶ stopping
///
/// An operation is one round trip: all of its commands go out at once, and then answers are
/// counted. Only the passes of `RunCached` outlast their operation.
class Deployment {
 public:
  enum class Phase : uint8_t {
    surveying,
    planned,
    starting,
    restoring,
    idle,
    loading,
    running,
    deciding,
    resetting,
    stopping
  };

  /// Begins the survey. All but `mesh` must outlive it.
  Deployment(Outbox& out, const PipeSpec& spec, const DriverSettings& settings,
             Measurements& measurements, Mesh mesh);
  Deployment(const Deployment&) = delete;
  Deployment& operator=(const Deployment&) = delete;

  /// Goes on from a finished survey, as `PipeSpec::plan` does. Throws if no plan fits.
  void choose_plan(bool is_whole_cluster);
  /// Whether each node can hold its stage's part of `version` beside what it has in `nodes`.
  bool has_room(const Version& version, const StateMap& nodes) const;
  /// The first outcome says that the stages are ready, unless `lost_state` says why they cannot be.
  void start(RestorePoint point);
  std::optional<Restoration::Loss> lost_state() const;
  /// Where the stages' state has come from.
  const std::string& sources() const { return sources_; }

  /// Call it when idle. A `DropForward` has no outcome, and may come at any time.
  void begin(const Operation& operation);
  /// Call it when deciding: has the stages update their weights.
  void commit();
  /// After a load has ended: makes what the stages hold now a new version.
  void label(const LoadState& load);
  void report(JobProgress progress);
  std::optional<Outcome> take_outcome() { return std::exchange(outcome_, {}); }

  void stop(bool keeps_state);
  /// The node will never answer again.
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
  void receive(const Filled& reply);
  void receive(const StateSent& reply);
  /// Ends the operation with a `StageError`, and resets the stages. Returns false if they cannot
  /// go on after this failure.
  bool reset_after(const Failure& failure);

  Phase phase() const { return phase_; }
  bool is_surveyed() const { return phase_ == Phase::surveying && survey_.is_done(); }
  bool has_stopped() const { return live_stages_.empty(); }
  /// Whether a message of this epoch is from these stages, and not from earlier ones.
  bool owns(uint64_t epoch) const { return epoch >= job_.epoch; }
  bool is_current(uint64_t epoch) const { return epoch == epoch_; }
  bool has_gradients() const { return pending_.microbatches > 0; }
  bool has_stages() const { return !jobs_.empty(); }
  /// Whether some node could not hold its stage twice over, as a move may need.
  bool is_crowded() const;
  const Version& version() const { return version_; }
  int64_t steps() const { return version_.steps; }
  const Backups& backups() const { return backups_.value(); }
  const Job& job() const { return job_; }
  const Plan& plan() const { return plan_; }

  /// Once after the stages' speeds have changed so that other cuts would be clearly faster: notes
  /// the speeds in the measurements, and says what has happened.
  std::optional<std::string> take_imbalance();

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
    std::optional<Upload> upload;
  };

  /// The passes of `RunCached`, which stay under way between operations.
  struct Session {
    uint64_t id = 0;
    std::map<uint64_t, std::optional<Batch>> outputs;  // By pass, until they are taken.
    bool is_awaited = false;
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
  void load(const LoadState& load);
  void end_loading();
  void ask_time();

  // In deployment_planning.cpp.
  void watch_speeds();

  // In deployment_passes.cpp.
  void run(const RunBatch& batch);
  void run(const RunCached& cached);
  void finish_cached();
  void run(const RunBackward& backward);
  void measure(std::optional<double> lr);
  void add_losses();
  std::vector<Share> deal(Pass pass, int microbatches);
  void send_schedule(const Pass& pass, const Schedule& schedule);
  const Schedule& training_schedule(int microbatches);

  Outbox* out_;
  const PipeSpec* spec_;
  const DriverSettings* settings_;
  Measurements* measurements_;
  Job job_;  // The first replica's.
  bool is_whole_cluster_ = false;
  NodeSurvey survey_;
  std::vector<Job> jobs_;  // By replica.
  Plan plan_;
  std::map<int, Schedule> schedules_;  // By number of microbatches.
  std::set<int> live_stages_;
  RestorePoint restore_point_;  // Until the stages have started.
  std::optional<Restoration> restoration_;
  std::string sources_;
  std::optional<Backups> backups_;
  std::optional<SpeedMonitor> speeds_;
  Bottleneck bottleneck_;

  Phase phase_ = Phase::surveying;
  uint64_t epoch_ = job_.epoch;
  Version version_;
  uint64_t passes_ = 0;
  std::map<uint64_t, std::vector<Share>> open_forwards_;  // By ticket.
  Session session_;
  bool has_had_session_ = false;
  std::optional<Failure> unreported_;  // Of a session's pass, while no operation was under way.
  Pending pending_;
  Round round_;
  std::optional<Outcome> outcome_;
  std::vector<ClockOffset> clocks_;  // By stage.
  double clocks_due_ = 0, report_due_ = 0;
};

}  // namespace troupe::pipeline
