#include "troupe/actors/caf/supervisor.hpp"

#include <algorithm>

#include "rpc/actors/lifecycle.hpp"
#include "rpc/calls/calling.hpp"
#include "rpc/group/group.hpp"
#include "rpc/mailboxes/mailboxes.hpp"
#include "rpc/mailboxes/monitors.hpp"
#include "rpc/supervision/restart_limit.hpp"
#include "rpc/supervision/tree.hpp"

namespace troupe::rpc {
namespace {

using Tree = std::shared_ptr<const TreeNode>;

/// The future is ready once the supervisor's children have all started.
Future<Instance> start_supervisor(const Tree& tree, const ActorStart& start,
                                  const std::function<void(const std::string&)>& on_giving_up = {});

/// Starts its children, and monitors them with CAF. Each child is in one of these states:
///
///     queued ─▶ starting ─▶ running ─▶ finished
///                  ▲ └────────┤ fails
///                  └──────────┘
class SupervisorActor final : public Actor {
 public:
  SupervisorActor(caf::actor_config& config, Tree tree, const Promise<Instance>& started,
                  std::function<void(const std::string&)> on_giving_up)
      : Actor(config),
        tree_(std::move(tree)),
        started_(started),
        on_giving_up_(std::move(on_giving_up)) {
    for (const Tree& node : tree_->children) {
      const bool has_finished = directory().is_released(node->registration);
      children_.push_back({node, has_finished ? State::finished : State::queued,
                           has_finished ? nullptr : worker_->activity->begin()});
      unfinished_ += has_finished ? 0 : 1;
    }
  }

  caf::behavior make_behavior() override {
    set_down_handler([this](const caf::down_msg& down) { on_down(down); });
    start_queued(0);
    return {[](Alarm) {}};
  }

  void on_exit() override {
    // An error of its own, such as a message that it has no handler for, ends the tree as well.
    const Ending ending = RunningActor::current()->mailbox->true_ending({});
    if (ending.is_failure && ending.reason != was_killed && on_giving_up_)
      on_giving_up_(ending.reason);
    started_.fail(std::make_exception_ptr(
        ActorError("the supervisor '{}' ended before its children had started", tree_->name)));
    if (!tree_->registration) tree_->release(directory(), {});
    children_.clear();
  }

 private:
  enum class State : uint8_t { queued, starting, running, finished };

  struct Slot {
    Tree node;
    State state = State::queued;
    Activity::Token start;  ///< Until it runs, since `join` must wait for that.
    RestartLimit limit;
    WorkerId host = 0;
    uint64_t attempt = 0;         ///< A step of any other attempt is stale.
    bool is_in_sequence = false;  ///< The next child starts once this one has.
  };

  Directory& directory() const { return *worker_->directory; }
  const SupervisorOptions& options() const { return tree_->spec().options; }

  /// Runs `step` once `future` is ready, unless the child's attempt has been called off by then.
  template <class T, class Step>
  void when_ready(size_t index, const Future<T>& future, Step step) {
    then(future, [=, this, attempt = children_[index].attempt](const Future<T>& done) {
      if (children_[index].attempt != attempt) return;
      try {
        step(done);
      } catch (...) {
        on_failure(index, current_error());
      }
    });
  }

  // -- Starting ----------------------------------------------------------------------------------

  void start_queued(size_t from) {
    for (size_t index = from; index < children_.size(); ++index) {
      if (children_[index].state != State::queued) continue;
      children_[index].is_in_sequence = true;
      start_after(index, Duration::zero());
      return;
    }
    started_.set(self_);
    has_started_ = true;
    if (unfinished_ == 0) quit();
  }

  void start_after(size_t index, Duration delay) {
    children_[index].state = State::starting;
    children_[index].start = worker_->activity->begin();
    ++children_[index].attempt;
    const Future<void> due =
        delay == Duration::zero() ? Future<void>(AnyFuture::ready()) : timer(delay);
    when_ready(index, due, [=, this](const auto&) { place(index, rpc::now()); });
  }

  void place(size_t index, Time since) {
    Slot& slot = children_[index];
    const std::optional<WorkerId> host = choose_host(*worker_, *slot.node);
    if (!host && rpc::now() - since > worker_->options.startup) {
      give_up(fmt::format("no worker that '{}' may run on is up", slot.node->name));
      return;
    }
    if (!host) {
      when_ready(index, timer(Duration(20)), [=, this](const auto&) { place(index, since); });
      return;
    }
    slot.host = *host;
    const Future<void> vacant(
        directory().vacate(slot.node->registration, *host, !slot.node->is_supervisor()));
    when_ready(index, vacant, [=, this](const Future<void>& done) {
      done.wait();
      when_ready(index, construct(children_[index]),
                 [=, this](const Future<Instance>& started) { on_started(index, started.wait()); });
    });
  }

  Future<Instance> construct(const Slot& slot) const {
    ActorStart start = directory().next_start(slot.node->registration);
    start.parent = self_;
    if (slot.node->is_supervisor()) return start_supervisor(slot.node, start);
    List arguments = slot.node->spec().arguments;
    arguments.insert(arguments.begin(), start);
    return Future<Instance>(
        rpc::request(*worker_, slot.host, {slot.node->spec().type, std::move(arguments)}));
  }

  void on_started(size_t index, const Instance& instance) {
    Slot& slot = children_[index];
    slot.state = State::running;
    slot.start = nullptr;
    const caf::actor actor = worker_->monitors->stand_in(instance);
    monitored_[actor.id()] = index;
    monitor(actor);
    if (std::exchange(slot.is_in_sequence, false)) start_queued(index + 1);
  }

  // -- Failing -----------------------------------------------------------------------------------

  void on_down(const caf::down_msg& down) {
    const auto entry = monitored_.extract(down.source.id());
    if (!entry) return;
    const size_t index = entry.mapped();
    const Ending ending = ending_from(down.reason);
    if (ending.is_failure && !is_stopping_) {
      on_failure(index, ending.reason);
      return;
    }
    finish(index, ending);
    if (is_stopping_) {
      stop_last();
      return;
    }
    if (unfinished_ == 0) quit();
  }

  void finish(size_t index, const Ending& ending) {
    Slot& slot = children_[index];
    slot.state = State::finished;
    slot.start = nullptr;
    ++slot.attempt;
    --unfinished_;
    slot.node->release(directory(), ending);
  }

  void on_failure(size_t index, const std::string& reason) {
    Slot& slot = children_[index];
    // A worker that was asked to leave is no fault of the child's.
    const bool has_left = worker_->mail.state_of(slot.host) == Worker::State::left;
    const std::optional<Duration> delay =
        has_left ? Duration::zero() : slot.limit.note_failure(rpc::now(), options());
    if (!delay) {
      give_up(fmt::format("'{}' has failed more often than its limit of {} within {} s: {}",
                          slot.node->name, options().max_restarts,
                          std::chrono::duration<double>(options().within).count(), reason));
      return;
    }
    if (!has_left)
      worker_->log(fmt::format("restarting the actor '{}': {}", slot.node->name, reason));
    options().restart == Restart::one_for_one ? start_after(index, *delay)
                                              : restart_all(index, *delay);
  }

  /// No child starts again before all have ended.
  void restart_all(size_t culprit, Duration delay) {
    monitored_.clear();
    std::vector<AnyFuture> waits{timer(delay)};
    for (Slot& slot : children_) {
      if (slot.state == State::finished) continue;
      slot.state = State::queued;
      slot.start = worker_->activity->begin();
      ++slot.attempt;
      vacate_below(*slot.node, waits);
    }
    when_ready(culprit, Future<void>(settled(waits)), [this](const auto&) { start_queued(0); });
  }

  void vacate_below(const TreeNode& node, std::vector<AnyFuture>& waits) const {
    if (const auto host = directory().host_of(node.registration))
      waits.push_back(directory().vacate(node.registration, *host, !node.is_supervisor()));
    for (const Tree& below : node.children) vacate_below(*below, waits);
  }

  void give_up(const std::string& cause) {
    const std::string reason =
        fmt::format("the supervisor '{}' has given up: {}", tree_->name, cause);
    started_.fail(std::make_exception_ptr(ActorError(reason)));
    if (has_started_ && on_giving_up_) on_giving_up_(reason);
    quit(exit_reason_of({reason, true}));
  }

  // -- Stopping ----------------------------------------------------------------------------------

  void obey_stop() override {
    if (std::exchange(is_stopping_, true)) return;
    for (size_t index = 0; index < children_.size(); ++index) {
      if (children_[index].state <= State::starting) finish(index, {was_stopped});
    }
    stop_last();
  }

  void stop_last() {
    for (; stopped_ < children_.size(); ++stopped_) {
      const Slot& last = children_[children_.size() - 1 - stopped_];
      if (last.state == State::running) {
        ActorHandle{handle().worker, last.node->name, true}.stop();
        return;
      }
    }
    quit(caf::exit_reason::user_shutdown);
  }

  const std::shared_ptr<Runtime> worker_ = runtime();
  const Instance self_ = RunningActor::current()->identity();
  Tree tree_;
  Promise<Instance> started_;
  std::function<void(const std::string&)> on_giving_up_;
  std::vector<Slot> children_;
  std::map<caf::actor_id, size_t> monitored_;
  size_t unfinished_ = 0, stopped_ = 0;
  bool has_started_ = false, is_stopping_ = false;
};

Future<Instance> start_supervisor(const Tree& tree, const ActorStart& start,
                                  const std::function<void(const std::string&)>& on_giving_up) {
  static const auto* const type = new std::string("supervisor");
  const Promise<Instance> started;
  detail::start_actor(start, *type, false, [&](caf::actor_system& system, bool) -> caf::actor {
    return system.spawn<SupervisorActor>(tree, started, on_giving_up);
  });
  return started.future();
}

}  // namespace

Future<ActorHandle> supervise(const std::string& name, std::vector<Child> children,
                              const SupervisorOptions& options) {
  const auto worker = runtime();
  const RunningActor* owner = RunningActor::current();
  const auto note = [worker, is_owned = owner != nullptr](const std::string& failure) {
    const TreeNews news{worker->mail.self(), is_owned, failure};
    worker->run_on_agent([=] { worker->group->termination().report(news); });
  };
  ActorStart start{name};
  std::function<void(const std::string&)> on_giving_up = [=](const std::string& reason) {
    worker->log(reason);
    note(reason);
  };
  if (owner != nullptr) {
    start.parent = owner->identity();
    on_giving_up = [worker, mailbox = owner->mailbox->shared_from_this(),
                    instance = owner->instance](const std::string& reason) {
      crash(*worker, *mailbox, instance, reason);
    };
  }

  const Tree tree =
      TreeNode::plant(*worker->directory, supervisor(name, std::move(children), options));
  const AnyPromise handle;
  try {
    start_supervisor(tree, start, on_giving_up)
        .on_ready(
            [handle, root = ActorHandle{worker->self().rank, name}](const AnyFuture& started) {
              handle.follow([&] { return started.error() ? started : ready(root); });
            });
  } catch (...) {
    tree->release(*worker->directory, {current_error(), true});
    throw;
  }
  if (owner != nullptr) owner->mailbox->add_tree(worker->mailboxes->find(name));
  note("");
  handle.future().report_if_unheard("the start of a supervisor");
  return Future<ActorHandle>(handle.future());
}

}  // namespace troupe::rpc
