#pragma once

#include <memory>
#include <optional>

#include "checkpoint/manager.hpp"
#include "driver/deployment.hpp"
#include "driver/journal.hpp"
#include "troupe/actors/interrupt.hpp"

namespace troupe::pipeline {

/// Keeps a pipe deployed, whatever happens to its nodes.
///
///     call ─▶ deployment ── a node is lost ─▶ stop the stages ─▶ restart or drop the node
///      ▲                                                                  │
///      └── replay the journal ◀─ load the newest base ◀─ cut the model anew
///
/// The caller sees only that the call took longer. Any of these steps may meet the next loss.
class Supervisor {
 public:
  Supervisor(Cluster& cluster, const ModelSpec& model, const PipeOptions& options);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor();

  const PipeSpec& spec() const { return spec_; }
  int64_t steps() const { return steps_; }
  const Plan& plan() const { return plan_; }
  const Job& job() const { return job_; }

  /// Calls a function of the deployment, again if need be. It must leave the state as it is.
  template <class Act, class... Args>
  auto read(Act act, const Args&... args) {
    std::invoke_result_t<Act, Deployment&, const Args&...> result;
    supervise([&] { result = std::invoke(act, *deployment_, args...); });
    return result;
  }

  /// Likewise for one that changes the state. The journal gets copies of the arguments.
  template <class Act, class... Args>
  auto change(Journal::Effect effect, Act act, const Args&... args) {
    std::invoke_result_t<Act, Deployment&, const Args&...> result;
    const auto entry = [&] {
      Keepsakes keep;
      Journal::Deed deed = [act, ... kept = keep(args)](Deployment& stages) {
        std::invoke(act, stages, kept...);
      };
      return Journal::Entry{effect, std::move(deed), keep.bytes};
    };
    perform([&](Deployment& stages) { result = std::invoke(act, stages, args...); }, entry);
    return result;
  }

  /// The same in general. `entry` is asked only if the journal could need it.
  void perform(const Journal::Deed& act, const std::function<Journal::Entry()>& entry);
  /// Never throws, and never waits.
  void forget(uint64_t ticket);
  /// The journal gets a copy, unless `weights` can be counted on to read the same again.
  void load(const Weights& weights, bool is_lasting);

  /// Call it before any long piece of work. After a signal it checkpoints and throws `Interrupted`.
  void heed_interrupt();
  /// Returns once the present state is on disk.
  void checkpoint();

  /// Entries may borrow this loader, until one of the two below is called.
  void borrow(const Loader& loader, bool reads_on);
  void return_loader();
  void lose_loader() { journal_.forget_borrowed(); }

 private:
  void supervise(const std::function<void()>& act);
  void begin_from(const PipeOptions& options);
  void announce(PipeEvent::Kind kind, const std::string& text) const;

  // Recovery.
  void retire(const NodeLoss& loss);
  void redeploy();
  void deploy(const State* state);
  void replay_since(int64_t base);
  void adopt(std::unique_ptr<Deployment> deployment);
  std::vector<Cluster::Worker> take_back(bool in_need);
  bool await_return(std::chrono::steady_clock::time_point deadline);
  void welcome_returned();
  [[noreturn]] void give_up(const std::string& reason);

  // Checkpoints.
  bool keeps_journal() const;
  /// Whether a loss could not be recovered from, or soon could not.
  bool is_exposed() const;
  void trim_journal();
  void after_step();
  void begin_checkpoint();
  void await_checkpoint();
  void finish_checkpoint();

  Cluster* cluster_;
  PipeSpec spec_;
  RecoveryOptions recovery_;
  Announce on_event_;
  std::function<void(const StepResult&)> on_replay_;
  int64_t first_steps_;
  int64_t steps_;

  std::optional<troupe::detail::DeferInterrupts> interrupts_;
  std::unique_ptr<Deployment> deployment_;  // Null while the pipe is to be recovered.
  Plan plan_;
  Job job_;
  bool is_recovering_ = false;
  std::string last_loss_;
  std::exception_ptr given_up_;

  Journal journal_;
  std::optional<CheckpointManager> checkpoints_;
  std::optional<Journal::Position> captured_;  // Of the checkpoint being written, if it is a base.
  uint64_t changes_ = 0;
  uint64_t captured_changes_ = 0;
  std::optional<uint64_t> saved_changes_;
};

}  // namespace troupe::pipeline
