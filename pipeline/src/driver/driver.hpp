#pragma once

#include <array>

#include "deployment/deployment.hpp"
#include "driver/checkpoint_writer.hpp"
#include "driver/journal.hpp"
#include "driver/membership_effects.hpp"
#include "driver/node_stores.hpp"

namespace troupe::pipeline {

/// Keeps a pipe running, whatever happens to its nodes. It is a pure state machine: it takes an
/// event and the time, returns commands, and touches no clock, socket or file. So the same code
/// runs in an actor (pipe/driver_actor.hpp) and in the tests' simulator.
///
///   ┌─▶ stopped ─▶ choosing ─▶ surveying ─▶ locating ─▶ building ─▶ replaying ─▶ ready ⇄ working
///   │                 ⇅                        └▶ opening ─┘                       ⇅
///   │              waiting                                                       saving
///   └── stopping ◀── a node or a link is lost, or the stages are to move
///
/// The first start takes the same path as a recovery. Any state may end in `failed`.
class Driver {
 public:
  enum class State : uint8_t {
    stopped,    ///< There are no stages, and no call needs them yet.
    choosing,   ///< Local nodes are restarting, or nodes are probing their links.
    waiting,    ///< Too few nodes are left.
    surveying,  ///< The chosen nodes are measuring themselves.
    locating,   ///< The nodes are listing the state that they hold.
    opening,    ///< They lack some, so the disk is checking the newest checkpoint.
    building,   ///< The stages are starting, and getting their state.
    replaying,  ///< The stages are running the journal.
    ready,      ///< The stages hold the present state, and are idle.
    working,    ///< The stages are running the call's operation.
    saving,     ///< Nothing may go on until a checkpoint has been written, or has begun.
    stopping,   ///< The stages are leaving their state to their nodes.
    failed,     ///< Every call gets the same error.
  };

  /// `spec` must outlive it.
  Driver(const PipeSpec& spec, DriverSettings settings, double now);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;

  /// `now` is in seconds, on any clock that never goes back.
  std::vector<DriverCommand> handle(double now, DriverEvent event);
  State state() const { return state_; }

 private:
  /// What is known of the checkpoint that is being written.
  struct Writing {
    uint64_t changes = 0;
    std::optional<Journal::Position> position;
    Version version;
  };

  void receive(DriverEvent& event);
  /// Each takes one step in the state of its name. Returns false if it must wait for an event.
  bool advance();
  bool when_stopped();
  bool when_choosing();
  bool when_waiting();
  bool when_surveying();
  bool when_locating();
  bool when_building();
  bool when_replaying();
  bool when_ready();
  bool when_working();
  bool when_saving();
  bool when_stopping();
  bool enter(State state);
  bool reply(std::exception_ptr error = nullptr);
  void announce(PipeEvent::Kind kind, std::string text, std::optional<int64_t> step = {});
  /// Commits the step if it is decided, and no checkpoint still needs the old weights.
  std::optional<Outcome> take_outcome();
  void record(Operation operation);
  /// The stages' version lies at `position` of the journal.
  void add_base_in_memory(Journal::Position position);
  bool close();

  // In driver_rebuilding.cpp.
  int most_depth() const;
  /// Of those that a killed driver has left on the nodes, if it is past the checkpoint.
  std::optional<Version> newest_kept_version();
  void attach_to(const Journal::Base& kept);
  bool build_from(const Journal::Base& base, ReadDone checkpoint = {});
  void announce_deployment();
  void on_read(ReadDone read);
  bool wait_for_nodes(std::string reason);
  bool fail_for_lack_of_base();

  // In driver_moves.cpp.
  void on_listed(const NodesListed& listed);
  void on_leaving(NodeId node);
  std::vector<Cluster::Worker> leaving_workers() const;
  /// Begins a move, or saves the state of leaving nodes that must wait for one.
  void consider_moving();
  std::optional<std::string> reason_to_move();

  // In driver_recovery.cpp.
  void on_node_lost(const NodeLost& lost);
  void on_peer_lost(const PeerLost& lost);
  void on_failure(const Failure& failure);
  std::vector<std::string> take_causes(const Mesh& mesh);
  /// From `stopped` to `replaying`.
  bool is_recovering() const { return state_ <= State::replaying; }
  bool stop_stages();
  /// These two enter `failed`: for an error, which they explain during a recovery, or for a lost
  /// node.
  bool fail_with(const std::exception_ptr& error);
  bool fail_for_loss(const std::string& reason);

  // Checkpoints.
  bool has_folder() const { return !settings_.folder.empty(); }
  bool can_recover() const { return settings_.recovery.attempts > 0; }
  bool is_saved() const { return saved_changes_ == changes_; }
  /// Whether the job could go on without any node's memory, and repeat nothing.
  bool is_safe() const { return is_saved() && journal_.has_durable_base(); }
  bool is_checkpoint_due() const;
  void note_load(const Call& call);
  void finish_checkpoint(const CheckpointWriter::Result& result);
  void trim_journal();
  std::string where_to_resume() const;

  const PipeSpec* spec_;
  DriverSettings settings_;
  Outbox out_;
  MembershipEffects membership_effects_{out_};
  Membership membership_;
  NodeStores stores_{out_, settings_};
  Measurements measurements_;
  CheckpointWriter writer_{out_, settings_.absolute_folder};
  Journal journal_;
  std::optional<Deployment> deployment_;

  State state_ = State::stopped;
  std::optional<Call> call_;  // Its operation is dropped once it is done.
  Outcome outcome_;
  int signal_ = 0;
  int64_t steps_ = settings_.steps;
  bool has_started_ = false;
  std::string announced_gpu_links_;
  std::exception_ptr fatal_;
  size_t first_size_ = 0;  // The nodes that the options' cuts and schedule are meant for.
  double call_begun_ = 0, step_seconds_ = 0;
  JobProgress progress_;

  struct {
    int count = 0;  // In this call.
    std::string cause;
    std::vector<NodeLost> lost_nodes;
    std::optional<PeerLost> lost_link;
    std::optional<Restoration::Loss> lost_state;
    bool had_stages = false;  // When they were told to stop.
    double stop_deadline = 0, next_start = 0;
    size_t nodes_before = 0;  // They get until `grace_end` to be as many again.
    double grace_end = 0;
    Journal::Base base;
    Journal::Position replayed = 0;
    uint64_t read_id = 0;
    std::vector<NodeId> tried;  // The nodes that were chosen last.
    std::vector<Cluster::Worker> newcomers;
    std::string shortage, announced_shortage;
    std::optional<double> wait_deadline;
  } recovery_;

  struct {
    bool is_wanted = false;     // The stages are to stop, once any checkpoint is written.
    bool is_optional = false;   // No node is leaving.
    bool is_under_way = false;  // They have stopped for a move, and nothing has failed since.
    bool is_back_to_save =
        false;  // The nodes that stay are too few, so those that leave serve again.
    double begun = 0, seconds = 0;
    double not_before = 0, rebalance_not_before = 0, save_at = 0;
  } move_;

  uint64_t changes_ = 0;
  std::optional<uint64_t> saved_changes_;
  struct {
    bool must_finish = false;  // The present state must be on disk before anything else is done.
    bool must_begin = false;
    Writing writing;
    std::optional<int64_t> newest;  // Of those that are known to be whole.
    std::exception_ptr error;       // Not yet reported.
    bool has_failed = false;        // The last one.
    Facts loader;
    std::set<std::string> sourced;  // Those of the settings that no load has replaced.
    double run_begun = 0, last_begun = 0;
    std::array<double, 2> last_seconds{};
  } checkpoints_;
};

}  // namespace troupe::pipeline
