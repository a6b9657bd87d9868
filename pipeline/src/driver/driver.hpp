#pragma once

#include <array>

#include "driver/checkpoint_writer.hpp"
#include "driver/deployment.hpp"
#include "driver/journal.hpp"
#include "driver/membership.hpp"

namespace troupe::pipeline {

struct DriverSettings {
  Address self;
  std::vector<Cluster::Worker> places;      ///< Every place of the cluster.
  std::vector<Cluster::Worker> in_service;  ///< The places whose nodes are linked.
  int replicas = 1;
  double patience = 10;  ///< In seconds.
  RecoveryOptions recovery;
  std::filesystem::path folder;  ///< For checkpoints; empty for none.
  int64_t checkpoint_every = 0;
  int64_t steps = 0;     ///< Taken before this pipe was made.
  bool resumes = false;  ///< The folder has a checkpoint of those steps to start from.
  /// The weights that the pipe was given, and the frozen ones among them that checkpoints refer to.
  std::shared_ptr<const Weights> source;
  std::set<std::string> sourced;
};

/// Keeps a pipe running, whatever happens to its nodes. It is a pure state machine: it takes an
/// event and the time, returns commands, and touches no clock, socket or file. So the same code
/// runs in an actor (pipe/driver_actor.hpp) and in the tests' simulator.
///
///      ┌─▶ stopped ─▶ opening ─▶ choosing ─▶ building ─▶ replaying ─▶ ready ⇄ working
///      │                            ⇅                                   ⇅
///      │                         waiting                              saving
///      └── stopping ◀── a node or a link is lost, or the stages are to move
///
/// The first start takes the same path as a recovery. Any state may end in `failed`.
class Driver {
 public:
  enum class State : uint8_t {
    stopped,    ///< There are no stages, and no call needs them yet.
    opening,    ///< The disk is checking the newest checkpoint.
    choosing,   ///< Local nodes are restarting, or nodes are probing their links.
    waiting,    ///< Too few nodes are left.
    building,   ///< The stages are starting, and loading the checkpoint.
    replaying,  ///< The stages are running the journal.
    ready,      ///< The stages hold the present state, and are idle.
    working,    ///< The stages are running the call's operation.
    saving,     ///< Nothing may go on until a checkpoint has been written, or has begun.
    stopping,   ///< The stages are freeing their memory.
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
    int64_t steps = 0;
    uint64_t changes = 0;
    std::optional<Journal::Position> position;
  };

  void receive(DriverEvent& event);
  /// Each takes one step in the state of its name. Returns false if it must wait for an event.
  bool advance();
  bool when_stopped();
  bool when_choosing();
  bool when_waiting();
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

  // Recovery.
  void on_node_lost(const NodeLost& lost);
  void on_peer_lost(const PeerLost& lost);
  void on_leaving(NodeId node);
  void on_failure(const Failure& failure);
  void on_read(ReadDone read);
  /// From `stopped` to `replaying`.
  bool is_recovering() const { return state_ <= State::replaying; }
  bool stop_stages();
  bool wait_for_nodes(std::string reason);
  /// These two enter `failed`: for an error, which they explain during a recovery, or for a lost
  /// node.
  bool fail_with(const std::exception_ptr& error);
  bool fail_for_loss(const std::string& reason);
  bool should_move() const;

  // Checkpoints.
  bool has_folder() const { return !settings_.folder.empty(); }
  bool can_recover() const { return settings_.recovery.attempts > 0; }
  bool is_saved() const { return saved_changes_ == changes_; }
  bool is_checkpoint_due() const;
  void note_load(const Call& call);
  void finish_checkpoint(const CheckpointWriter::Result& result);
  void trim_journal();
  std::string where_to_resume() const;

  const PipeSpec* spec_;
  DriverSettings settings_;
  Outbox out_;
  Membership membership_;
  CheckpointWriter writer_{out_};
  Journal journal_;
  std::optional<Deployment> deployment_;

  State state_ = State::stopped;
  std::optional<Call> call_;  // Its operation is dropped once it is done.
  Outcome outcome_;
  int signal_ = 0;
  int64_t steps_ = settings_.steps;
  bool has_started_ = false;
  std::exception_ptr fatal_;

  struct {
    int count = 0;  // In this call.
    std::string cause;
    std::vector<NodeLost> lost_nodes;
    std::optional<PeerLost> lost_link;
    bool was_surveying = false;  // When the stages were told to stop.
    double stop_deadline = 0, next_start = 0;
    int64_t base = Journal::start;
    std::optional<LoadState> restore;
    Journal::Position replayed = 0;
    uint64_t read_id = 0;
    std::vector<NodeId> tried;  // The nodes that were chosen last.
    std::vector<Cluster::Worker> newcomers;
    std::string shortage, announced_shortage;
    std::optional<double> wait_deadline;
    bool is_moving = false;
    double next_move = 0;
  } recovery_;

  uint64_t changes_ = 0;
  std::optional<uint64_t> saved_changes_;
  struct {
    bool must_finish = false;  // The present state must be on disk before anything else is done.
    bool must_begin = false;
    Writing writing;
    std::optional<int64_t> newest;  // Of those that are known to be whole.
    std::exception_ptr error;       // Not yet reported.
    Facts loader;
    std::set<std::string> sourced;  // Those of the settings that no load has replaced.
    double run_begun = 0, last_begun = 0;
    std::array<double, 2> last_seconds{};
  } checkpoints_;
};

}  // namespace troupe::pipeline
