#pragma once

#include <list>
#include <map>
#include <mutex>
#include <set>
#include <variant>

#include "rpc/calls/runtime.hpp"
#include "rpc/protocol/actor_messages.hpp"
#include "troupe/actors/caf/handle.hpp"
#include "troupe/actors/status.hpp"

namespace troupe::rpc {

inline constexpr auto was_killed = "it was killed";

/// A message that has arrived.
struct Delivery {
  Deliver message;
  std::vector<Value::Reference> references;
  std::shared_ptr<ContextState> context;
  std::optional<Future<Tensors>> broadcast;
  bool is_withdrawn = false;
};

struct Continuation {
  Activity::Token token;
  std::function<void()> run;
};

/// Tells an actor that its `Mailbox` has an entry for it.
struct Wake : LocalMessage {};

/// What waits for one actor, and which instance of that actor is running. CAF's own mailbox gets
/// only a `Wake` for each entry in turn. So CAF's exit and down messages skip the backlog, and the
/// backlog outlasts a crash.
///
/// An actor is *paused*, and takes no entry, while a message of its own waits for room in another
/// mailbox. Paused actors could wait for each other in a cycle. So an actor that pauses sends a
/// probe to those that it waits for, which pass it on if they are paused too. If the probe returns,
/// the actor is *excused*: it takes its present backlog, which makes room for the one before it.
/// An actor that blocks on a future passes a probe on to those that it has asked. What else it may
/// wait for is unknown, so after a second it returns the probe too, and after twice as long the
/// next time. That ends any deadlock, and lets a slow actor overfill its senders' queues only a few
/// times.
///
/// Any thread may call it.
class Mailbox : public std::enable_shared_from_this<Mailbox> {
 public:
  using Entry = std::variant<Continuation, Delivery>;

  /// A supervised actor's mailbox has a `key` of its own; any other is known by the actor's name.
  Mailbox(Runtime& runtime, ActorHandle handle, const std::string& key = "");

  const ActorHandle& handle() const { return handle_; }
  const std::string& key() const { return supervision_ ? supervision_->key : handle_.name; }
  /// Of the latest start.
  int restarts() const;
  ActorStatus status() const;

  // -- Instances ---------------------------------------------------------------------------------

  /// Admits only that start from now on, and kills the running instance. The future is ready once
  /// none runs, and the names of its supervision trees are free.
  AnyFuture vacate(int generation);
  /// Notes the root of a tree that the running instance has started.
  void add_tree(std::weak_ptr<Mailbox> root);
  /// Whether the actor is the child of an earlier instance of `parent`.
  bool is_child_of_predecessor(const Instance& parent) const;
  /// Before the constructor. Throws if the start is not the admitted one.
  Id begin(const ActorStart& start, const std::string& type);
  void set_parent(caf::actor_addr parent);
  /// After the constructor.
  void attach(Id instance, caf::actor actor);
  /// Ready once an instance is attached, or has failed to be.
  AnyFuture when_attached();
  /// The running instance, or 0; and its actor, which is null until it is attached.
  std::pair<Id, caf::actor> running() const;
  /// With 0, these two are for whichever instance runs. `kill` returns false if it has ended, or
  /// has been killed before.
  bool kill(Id instance, const std::string& reason);
  Future<Ending> ending_of(Id instance);
  bool is_killed() const;
  /// What `ending` becomes if the running instance has been killed.
  Ending true_ending(Ending ending) const;
  /// Drops the instance's continuations, and returns its parent.
  caf::actor_addr end(const Ending& ending);
  /// Refuses the backlog, and all later entries.
  void close(const std::string& reason);

  // -- Entries -----------------------------------------------------------------------------------

  /// These leave their argument alone, and return false, if nothing would ever take it.
  bool push(Delivery& delivery);
  bool push(Id instance, Continuation& continuation);
  void withdraw(Id message);

  /// For the actor: a turn begins with a `Wake`.
  std::optional<Entry> begin_turn();
  void end_turn();
  /// Tells the sender that `message` is taken, or leaves that to the next message of its channel.
  void acknowledge(const Deliver& message);
  /// Notes an `ask` that is to be answered later. If the instance fails first, the asker is told,
  /// and `take_deferred` returns false.
  void defer(Id call);
  bool take_deferred(Id call);

  // -- Backpressure ------------------------------------------------------------------------------

  /// Pauses the actor until `room` is ready.
  void pause(const ActorHandle& receiver, const AnyFuture& room);
  /// For an actor that may block on the answer.
  void note_ask(const ActorHandle& receiver, const AnyFuture& answer);
  bool is_excused() const;
  /// For an actor with a thread of its own: blocks while it is paused.
  void await_room();
  /// Around any wait of such an actor. `interrupt` fails if the actor is killed.
  void begin_wait(const AnyPromise& interrupt);
  void end_wait();
  /// For the agent.
  void receive(const CycleProbe& probe);

 private:
  struct Supervision {
    std::string key;
    int generation = 0, restarts = 0;
    Activity::Token restart;  ///< From a failure to the next start, which `join` must wait for.
    std::vector<std::weak_ptr<Mailbox>> trees;
  };

  /// What most actors never need. It is made at first use, since idle actors should be small.
  struct Extras {
    std::optional<AnyPromise> ending, attached;
    std::optional<std::string> kill_reason;
    std::optional<Ending> last_ending;
    std::set<Id> deferred;

    std::map<ActorHandle, AnyFuture> awaited_rooms;
    std::multiset<ActorHandle> asked;
    Duration patience{1000};  ///< How long it blocks before it suspects a deadlock.
    int64_t excused_turns = 0;
    std::set<Id> probes_seen;
    bool has_probe_timer = false;
    std::optional<AnyPromise> unpaused, interrupt;
    Time waiting_since;  ///< While there is an `interrupt`.
  };

  using Lock = std::unique_lock<std::mutex>;

  Extras& extras();
  bool is_paused() const;
  bool has_turn() const;
  void wake_when_ready(const AnyFuture& future);
  void await_supervisor();

  // These release the lock.
  void wake(Lock& lock);
  void interrupt_if_killed(Lock& lock);
  void start_probe(Lock& lock, bool is_repeated);
  void forward(Lock& lock, CycleProbe probe);

  Runtime* runtime_;
  const ActorHandle handle_;
  const std::unique_ptr<Supervision> supervision_;
  mutable std::mutex mutex_;
  const std::string* type_ = nullptr;
  Id instance_ = 0, last_instance_ = 0, parent_id_ = 0;
  uint64_t parent_lineage_ = 0;
  caf::actor actor_;
  caf::actor_addr parent_;
  std::list<Entry> entries_;
  int64_t unacknowledged_bytes_ = 0;
  std::unique_ptr<Extras> extras_;
  bool is_awake_ = false;  // A `Wake` is on its way, or its turn has not ended.
  bool is_closed_ = false;
};

/// Tells the sender that a message will not be handled.
void turn_away(Runtime& runtime, const Deliver& message, const std::string& text, bool is_absent);

}  // namespace troupe::rpc
