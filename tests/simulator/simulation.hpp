#pragma once

#include <deque>

#include "disk.hpp"
#include "driver/driver.hpp"
#include "nodes.hpp"

namespace troupe::simulator {

using pipeline::Driver;

struct Setup {
  /// How the user's program takes a step.
  enum class Loop : uint8_t { fit, train_step, accumulate };

  int nodes = 4;
  int unlisted = 0;  ///< Of those, how many the job is not given at first: the last ones.
  int replicas = 1;
  int layers_per_node = 1;
  int needed = 1;  ///< The fewest nodes that hold the model. More than 1 needs a single replica.
  bool is_local = false;
  Loop loop = Loop::fit;
  int64_t steps = 12;
  int64_t load_at = -1;     ///< The program loads weights of its own after so many steps.
  bool has_source = false;  ///< The frozen weights are given, and checkpoints refer to them.
  bool has_folder = true;
  int sharers = 0;  ///< How many nodes see that folder: the first ones.
  int64_t checkpoint_every = 3;
  RecoveryOptions recovery;
  double pass_seconds = 0.1, latency = 1e-3, disk_seconds = 1e-3;
  bool counts_traffic = false;
};

/// The real `Driver` among simulated nodes, links and a disk, under a user who trains to the last
/// step, and resumes the run whenever it ends for a good reason. It throws a `Violation` unless
///
/// - each step is committed once and in order, and gives the loss of an undisturbed run;
/// - each checkpoint gives that run's state, and the newest that was announced stays on disk;
/// - no checkpoint holds a frozen weight that it could refer to;
/// - a signal loses no step, unless a failure has come before it;
/// - no node's store grows past a few versions of the state;
/// - the job ends, with that run's weights, and leaves no stage and no store behind.
class Simulation {
 public:
  Simulation(uint64_t seed, const Setup& setup);
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;

  void run();
  /// The pipe's events so far, each on a new line.
  std::string story() const;

  /// The driver's machine comes after the nodes'.
  int driver_machine() const { return setup.nodes; }
  void kill_driver(bool silently);
  void signal_driver();
  /// Adds the node to the job's list, or takes it off.
  void set_listed(int machine, bool is_listed);
  /// Damages the newest checkpoint, if there is another.
  void damage_checkpoint();

  const Setup setup;
  World world;
  Nodes nodes;
  Disk disk;
  double disk_seconds = setup.disk_seconds;
  /// The nodes that the user names after a start has failed.
  std::set<int> dependable;

  /// After each event that the driver has handled, with its state then.
  std::function<void(Driver::State)> on_event;
  /// After each step that the user has seen.
  std::function<void(int64_t step)> on_step;

  /// What happened.
  struct {
    std::vector<std::pair<double, PipeEvent>> events;
    std::vector<std::vector<int>> layouts;  ///< The machine of each stage, for each deployment.
    std::vector<std::string> errors;
    int replayed_steps = 0, lost_steps = 0, starts = 0, attachments = 0;
    int weights_read = 0, checkpoints_opened = 0, chunks = 0;
    /// With `counts_traffic`: what the driver has sent and received, and its time in handling that.
    int64_t messages = 0, bytes = 0;
    double driver_seconds = 0;
    int64_t digest = 0;  ///< Of every event, command and time.
  } log;

 private:
  // The driver's process.
  void start_driver(bool on_all_nodes);
  void launch(const std::vector<Cluster::Worker>& places);
  void name_state(pipeline::DriverSettings& settings, const Disk::Checkpoint* resumed);
  void post_list();
  void feed(DriverEvent event);
  void count_traffic(const auto& variant);
  void post(double seconds, DriverEvent event);
  void perform(pipeline::DriverCommand& command);
  void connect(const Cluster::Worker& lost);
  void serve_disk();

  // The user's program.
  void serve(const pipeline::Notice& notice);
  void take(const pipeline::Reply& reply);
  void take(const std::exception_ptr& error);
  void take_first(const pipeline::Reply& reply);
  void plan_step();
  void call_next();
  Example batch_of(int64_t step, int part = 0) const;

  // The undisturbed run.
  void train_reference();
  void check(const StepResult& result) const;
  void check_disk();
  void check_stores() const;

  const int microbatches_ = setup.replicas;
  const pipeline::PipeSpec* spec_;
  std::vector<Parameters> states_, loaded_states_;  // By steps taken; the second after any load.
  std::vector<double> losses_;                      // Likewise.
  std::shared_ptr<Weights> source_ = std::make_shared<Weights>();
  std::shared_ptr<Weights> own_weights_ = std::make_shared<Weights>();

  std::optional<Driver> driver_;
  std::vector<Cluster::Worker> places_;
  std::set<int> listed_;
  std::set<NodeId> watched_;
  std::deque<pipeline::DiskCommand> disk_queue_;
  std::deque<pipeline::Call> calls_;
  pipeline::Call last_call_;
  int64_t steps_ = 0, promised_ = -1, furthest_ = 0, attached_at_ = -1;
  bool has_started_ = false, is_in_call_ = false, is_signalled_ = false;
  bool was_damaged_ = false, is_done_ = false, has_met_failure_ = false;
  uint64_t tickets_ = 0;
};

}  // namespace troupe::simulator
