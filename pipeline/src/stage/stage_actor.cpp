// The stage actor puts the driver's commands and the partitions' offers in order, and feeds
// them to the stream. It queues all that is ready, so the stream never waits for it between tasks.

#include "stage/stage.hpp"
#include "troupe/actors/active_jobs.hpp"

namespace troupe::pipeline {
namespace {

using Contents = Stage::Contents;

struct Begin : LocalMessage {};

struct Built : LocalMessage {
  Wiring wiring;
};

/// A stage without a driver has waited long enough for a `Commit` from another stage.
struct CommitOverdue : LocalMessage {};

struct WatchLinks : LocalMessage {};

/// The stage has left its state in the store.
struct Retired : LocalMessage {};

class StageActor final : public StageMember {
 public:
  using StageMember::StageMember;

  const char* name() const override { return "troupe.stage"; }

  void on_exit() override {
    partitions_.clear();
    work_list_.clear();
    terms_.clear();
    StageMember::on_exit();
  }

  caf::behavior make_behavior() override {
    return {
        [this](Begin) { build(); },
        [this](const Built& built) { open(built.wiring); },
        [this](const Run& run) {
          stage().router().expect(epoch_, run.transfers);
          work_list_.add(run.pass.id, run.actions);
        },
        [this](Offered& offered) {
          if (offered.epoch == epoch_) work_list_.offer(std::move(offered.offer));
        },
        [this](const Measure&) { measure(); },
        [this](TiedGradient& tied) {
          if (tied.epoch == epoch_) terms_.push_back(std::move(tied));
          work_list_.poll();
        },
        [this](const Commit& commit) { end_step(commit); },
        [this](const Assign& assign) {
          in_turn("loading", [assign](Contents& c) { c.state->assign(assign); });
        },
        [this](const Withdrawal& withdrawal) {
          fill([withdrawal](StageState& state) { return state.adopt(withdrawal); });
        },
        [this](const ReadFiles& request) {
          fill([request](StageState& state) { return state.read(request); });
        },
        [this](const Label& label) {
          version_ = label.version.id;
          for_good("loading", [label](Contents& c) { c.state->label(label.version); });
        },
        [this](const LendState& request) { lend(request); },
        [this](const WriteShard& request) { stage().write_shard(request); },
        [this](const Progress& news) {
          stage().exchange().node().active_jobs().update(
              stage().job().stage_address(stage().index()).name, news.progress);
        },
        [this](const Capture& capture) { take_snapshot(capture.snapshot); },
        [this](const ReadChunk& request) { stage().read_chunk(request); },
        [this](const TransferHeader& header) { stage().router().receive(header); },
        [this](const ExchangesStarted& news) {
          if (news.epoch == epoch_)
            stage().router().links().watchdog().hear(news.stage, news.count);
        },
        [this](WatchLinks) { watch_links(); },
        [this](const Fetch& fetch) {
          in_turn("saving", [&stage = stage(), epoch = epoch_, fetch](Contents& c) {
            stage.reply(Fetched{epoch, c.weights->fetch(fetch.tensor)});
          });
        },
        [this](const Sync&) { acknowledge(); },
        [this](const Forget& forget) {
          in_turn("cleaning up", [forget](Contents& c) {
            for (auto& [index, partition] : c.partitions) partition.forget(forget.pass);
          });
        },
        [this](const AskTime& ask) {
          stage().reply(Time{epoch_, stage().index(), ask.asked, clock_time()});
        },
        [this](const Reset& reset) { start_over(reset); },
        [this](const NodeLost& lost) { lose(lost); },
        [this](const NodeLeaving& leaving) { stage().reply(leaving); },
        [this](const Stop& stop) { stop.keeps_state ? retire() : end(); },
        [this](CommitOverdue) { retire(); },
        [this](Retired) { end(); },
    };
  }

 private:
  // A task keeps the stage alive, so its work may refer to that, but never to this actor.
  Stream::Task task(const char* what, std::function<void(Contents&)> work, bool fatal = false) {
    return stage().task(epoch_, [what] { return what; }, std::move(work), fatal);
  }

  void in_turn(const char* what, std::function<void(Contents&)> work, bool fatal = false) {
    append(task(what, std::move(work), fatal));
  }

  /// For work that no later failure may cancel, and whose own failure is the end of the stage.
  void for_good(const char* what, std::function<void(Contents&)> work) {
    append(stage().task(Stage::lasting, [what] { return what; }, std::move(work), true));
  }

  void append(Stream::Task work) {
    work_list_.add([work = std::move(work)]() mutable { return std::move(work); });
  }

  void acknowledge() {
    in_turn("reporting", [&stage = stage(), epoch = epoch_](Contents&) {
      stage.compute_stream()->synchronize();
      stage.reply(Done{epoch, stage.index(), memory_stats(stage.device())});
    });
  }

  void fill(std::function<std::vector<int>(StageState&)> work) {
    in_turn("loading", [&stage = stage(), epoch = epoch_, work = std::move(work)](Contents& c) {
      stage.reply(Filled{epoch, stage.index(), work(*c.state)});
    });
  }

  void lend(const LendState& request) {
    for_good("copying its state", [&stage = stage(), request](Contents& c) {
      stage.tell_keeper(c.state->lend(request.keys));
      if (request.send) stage.tell_keeper(*request.send);
    });
  }

  void build() {
    const auto self = caf::actor_cast<caf::actor>(this);
    stage().exchange().watch(stage().job().driver.node, self);
    const auto work = [&stage = stage(), self](Contents&) {
      caf::anon_send(self, Built{{}, stage.build()});
    };
    in_turn("starting", work, true);
  }

  void open(const Wiring& wiring) {
    const auto self = caf::actor_cast<caf::actor>(this);
    for (int i = 0; i < std::ssize(stage().job().placement); ++i) {
      if (stage().job().placement[i] != stage().index()) continue;
      link_to(
          partitions_.emplace_back(spawn_partition(stage().shared_from_this(), self, wiring, i)));
    }
    if (stage().router().has_gpu_links()) watch_links();
    acknowledge();
  }

  void watch_links() {
    stage().router().watch(epoch_, clock_time());
    const std::chrono::milliseconds longest_pause(500);
    delayed_send(this, std::min(stage().exchange().node().options().patience / 2, longest_pause),
                 WatchLinks{});
  }

  void measure() {
    in_turn("sharing tied gradients",
            [&stage = stage(), epoch = epoch_, ties = tie_transfers_](Contents& c) {
              if (stage.replica_sum() != nullptr) stage.replica_sum()->send_layers(epoch);
              stage.router().expect(epoch, ties);
              c.weights->share_ties([&](int other, TiedTerm term) {
                stage.router().send(other, stage.job().stage_address(other),
                                    TiedGradient{epoch, std::move(term)}, stage.router().mark());
              });
            });
    work_list_.add([this]() -> Stream::Task {
      if (terms_.size() < terms_due_) return nullptr;
      return task("measuring the gradients",
                  [&stage = stage(), epoch = epoch_, terms = std::exchange(terms_, {})](
                      Contents& c) { stage.reply(report(stage, epoch, c, terms)); });
    });
  }

  static Measured report(Stage& stage, uint64_t epoch, Contents& contents,
                         const std::vector<TiedGradient>& received) {
    std::vector<TiedTerm> terms;
    for (const TiedGradient& tied : received) {
      if (tied.ready) stage.compute_stream()->wait(*tied.ready);
      terms.push_back(tied.term);
    }
    Measured measured{epoch, stage.index()};
    stage.profiler().time({Activity::Kind::optimizer}, [&] { contents.weights->sum_ties(terms); });
    if (stage.replica_sum() != nullptr) stage.replica_sum()->complete(epoch, contents.observations);
    stage.profiler().time({Activity::Kind::optimizer}, [&] {
      measured.norms = contents.weights->norms();
      // Before the step is decided, the device must have reported any fault and read those terms.
      stage.compute_stream()->synchronize();
    });
    measured.profile = stage.profiler().take_profile(stage.exchange().node().links().traffic());
    const MemoryStats memory = memory_stats(stage.device());
    measured.profile.bytes = memory.in_use + memory.cached;
    stage.is_prepared() = true;
    return measured;
  }

  // Other stages may have committed already, so nothing can undo this.
  void end_step(const Commit& commit) {
    if (commit.from != version_) return;
    version_ = commit.to;
    last_commit_ = commit;
    stage().is_prepared() = false;
    for_good("updating the weights", [&stage = stage(), commit](Contents& c) {
      c.state->begin_step(commit.to);
      if (commit.apply) {
        stage.profiler().time({Activity::Kind::optimizer},
                              [&] { c.weights->update(commit.grad_scale, commit.rates); });
        c.observations.apply();
      }
      c.weights->drop_gradients();
      c.observations.clear();
    });
    if (is_orphan_) go_on_alone();
  }

  void take_snapshot(uint64_t id) {
    for_good("taking a snapshot", [&stage = stage(), id](Contents& c) {
      stage.compute_stream()->synchronize();
      auto [items, tensors] = c.weights->state();
      stage.snapshot().take(id, items, std::move(tensors));
      stage.reply(Captured{id, stage.index(), std::move(items)});
    });
  }

  void start_over(const Reset& reset) {
    stage().abandon_before(epoch_ = reset.epoch);
    stage().is_prepared() = false;
    work_list_.clear();
    terms_.clear();
    for (const caf::actor& partition : partitions_) send(partition, reset);
    in_turn("cleaning up", [&stage = stage(), reset](Contents& c) {
      stage.drain();
      for (auto& [index, partition] : c.partitions) partition.forget_all();
      if (!reset.drop_gradients) return;
      if (stage.replica_sum() != nullptr) stage.replica_sum()->start_over();
      c.weights->drop_gradients();
      c.observations.clear();
    });
    acknowledge();
  }

  void lose(const NodeLost& lost) {
    if (lost.node == stage().job().driver.node) {
      is_orphan_ = true;
      go_on_alone();
    } else {
      stage().reply(PeerLost{epoch_, stage().index(), lost.node, lost.cause});
    }
  }

  /// Without a driver: sees to it that all stages end at the same step, and retires.
  void go_on_alone() {
    constexpr std::chrono::seconds longest_wait(3);
    const Job& job = stage().job();
    for (int other = 0; last_commit_ && other < job.mesh.stages(); ++other) {
      if (other != stage().index())
        stage().exchange().send(job.stage_address(other), *last_commit_);
    }
    if (stage().is_prepared() && job.mesh.stages() > 1) {
      delayed_send(this, longest_wait, CommitOverdue{});
    } else {
      retire();
    }
  }

  /// Drops all work but the updates that are queued, and leaves the state in the node's store.
  void retire() {
    if (std::exchange(is_retiring_, true)) return;
    stage().abandon_before(Stage::lasting);
    work_list_.clear();
    // The actor hears when the task is gone, whether it has run or has been skipped.
    const std::shared_ptr<void> farewell(nullptr, [self = address()](void*) {
      caf::anon_send(caf::actor_cast<caf::actor>(self), Retired{});
    });
    for_good("leaving its state", [&stage = stage(), farewell](Contents& c) {
      stage.drain();
      const int64_t share = available_memory() / stage.job().mesh.stages_on_host(stage.index());
      if (c.state) stage.tell_keeper(c.state->leave(share / 4 * 3));
      stage.cancel();
    });
  }

  // A normal exit would not end the linked actors.
  void end() { quit(caf::exit_reason::user_shutdown); }

  uint64_t epoch_ = stage().job().epoch;
  uint64_t version_ = 0;  // The id of the stage's version, once its queued tasks have run.
  std::optional<Commit> last_commit_;
  bool is_orphan_ = false, is_retiring_ = false;
  std::vector<caf::actor> partitions_;
  WorkList work_list_{
      [this](Stream::Task work) { stage().compute_stream()->enqueue(std::move(work)); }};
  std::vector<Transfer> tie_transfers_ =
      transfers_of(stage().index(), tie_transfers(stage().job()));
  std::vector<TiedGradient> terms_;
  size_t terms_due_ = StageWeights::terms_due(stage().job(), stage().index());
};

}  // namespace

caf::actor spawn_stage(const std::shared_ptr<Stage>& stage) {
  caf::actor actor = stage->exchange().system().spawn<StageActor>(stage);
  stage->exchange().enroll(stage->job().stage_address(stage->index()).name, actor);
  caf::anon_send(actor, Begin{});
  return actor;
}

}  // namespace troupe::pipeline
