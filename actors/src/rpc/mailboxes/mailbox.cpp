#include "rpc/mailboxes/mailbox.hpp"

#include <ranges>

#include <caf/send.hpp>

namespace troupe::rpc {
namespace {

std::string unanswered_text(const ActorHandle& actor, const std::string& reason) {
  return fmt::format("the actor '{}' ended before it answered: {}", actor.name, reason);
}

/// The same for all instances of one actor.
uint64_t lineage_of(const Instance& actor) {
  return random_key(is_supervised_key(actor.mailbox) ? 0 : rank_of(actor.worker()), actor.mailbox);
}

}  // namespace

void turn_away(Runtime& runtime, const Deliver& message, const std::string& text, bool is_absent) {
  const WorkerId sender = maker_of(message.id);
  if (message.kind == Deliver::Kind::ask) {
    runtime.mail.send(sender, Unanswered{message.id, message.channel, text, is_absent});
  } else {
    runtime.mail.send(sender, Taken{message.channel, message.id});
  }
}

Mailbox::Mailbox(Runtime& runtime, ActorHandle handle, const std::string& key)
    : runtime_(&runtime),
      handle_(std::move(handle)),
      supervision_(key.empty() ? nullptr : std::make_unique<Supervision>(Supervision{key})) {}

Mailbox::Extras& Mailbox::extras() {
  if (!extras_) extras_ = std::make_unique<Extras>();
  return *extras_;
}

int Mailbox::restarts() const {
  const std::scoped_lock lock(mutex_);
  return supervision_ ? supervision_->restarts : 0;
}

ActorStatus Mailbox::status() const {
  constexpr size_t longest_name = 200;
  const std::scoped_lock lock(mutex_);
  ActorStatus status{.name = handle_.name.substr(0, longest_name),
                     .type = type_ == nullptr ? "" : type_->substr(0, longest_name),
                     .id = last_instance_,
                     .parent = parent_id_,
                     .state = is_awake_ ? "busy" : "idle",
                     .restarts = supervision_ ? supervision_->restarts : 0};
  if (is_paused()) status.state = "paused";
  if (!actor_) status.state = instance_ == 0 && type_ != nullptr ? "restarting" : "starting";
  for (const Entry& entry : entries_) {
    const auto* delivery = std::get_if<Delivery>(&entry);
    if (delivery == nullptr) continue;
    ++status.messages;
    status.bytes += delivery->message.bytes - PendingCalls::bytes_per_call;
  }
  return status;
}

// -- Instances -----------------------------------------------------------------------------------

AnyFuture Mailbox::vacate(int generation) {
  Lock lock(mutex_);
  supervision_->generation = generation;
  std::vector<std::weak_ptr<Mailbox>> occupied = supervision_->trees;
  occupied.push_back(weak_from_this());
  lock.unlock();
  std::vector<AnyFuture> endings;
  for (const std::weak_ptr<Mailbox>& each : std::views::reverse(occupied)) {
    const auto mailbox = each.lock();
    const Id instance = mailbox ? mailbox->running().first : 0;
    if (instance == 0) continue;
    mailbox->kill(instance,
                  mailbox.get() == this ? "its supervisor restarts it" : "its parent has ended");
    endings.push_back(mailbox->ending_of(instance));
  }
  return settled(endings);
}

void Mailbox::add_tree(std::weak_ptr<Mailbox> root) {
  const std::scoped_lock lock(mutex_);
  if (!supervision_) return;
  std::erase_if(supervision_->trees, [](const auto& tree) { return tree.expired(); });
  supervision_->trees.push_back(std::move(root));
}

bool Mailbox::is_child_of_predecessor(const Instance& parent) const {
  const std::scoped_lock lock(mutex_);
  return parent_id_ != 0 && parent_id_ != parent.id && parent_lineage_ == lineage_of(parent);
}

Id Mailbox::begin(const ActorStart& start, const std::string& type) {
  const std::scoped_lock lock(mutex_);
  if (is_closed_ || instance_ != 0 ||
      (supervision_ && supervision_->generation != start.generation))
    throw ActorError("the start of the actor '{}' has been called off", handle_.name);
  if (supervision_) {
    supervision_->restarts = start.restarts;
    supervision_->restart = nullptr;
  }
  parent_lineage_ = start.parent ? lineage_of(*start.parent) : 0;
  type_ = &type;
  parent_id_ = start.parent ? start.parent->id : 0;
  return instance_ = last_instance_ = runtime_->mail.new_id();
}

void Mailbox::attach(Id instance, caf::actor actor) {
  Lock lock(mutex_);
  if (instance_ != instance) return;
  actor_ = std::move(actor);
  if (extras_ && extras_->kill_reason) caf::anon_send_exit(actor_, caf::exit_reason::kill);
  const auto attached = extras_ ? std::exchange(extras_->attached, {}) : std::nullopt;
  wake(lock);
  if (attached) attached->set({});
}

AnyFuture Mailbox::when_attached() {
  const std::scoped_lock lock(mutex_);
  if (actor_ || is_closed_) return AnyFuture::ready();
  if (!extras().attached) extras_->attached.emplace();
  return extras_->attached->future();
}

void Mailbox::set_parent(caf::actor_addr parent) {
  const std::scoped_lock lock(mutex_);
  parent_ = std::move(parent);
}

std::pair<Id, caf::actor> Mailbox::running() const {
  const std::scoped_lock lock(mutex_);
  return {instance_, actor_};
}

bool Mailbox::kill(Id instance, const std::string& reason) {
  Lock lock(mutex_);
  if (instance_ == 0 || (instance != 0 && instance != instance_) || extras().kill_reason)
    return false;
  extras_->kill_reason = reason;
  if (actor_) caf::anon_send_exit(actor_, caf::exit_reason::kill);
  await_supervisor();
  interrupt_if_killed(lock);
  return true;
}

Future<Ending> Mailbox::ending_of(Id instance) {
  const std::scoped_lock lock(mutex_);
  Extras& extra = extras();
  if (instance != 0 && instance != last_instance_) return ready(Ending{"it has ended", true});
  if (instance_ == 0 && extra.last_ending) return ready(*extra.last_ending);
  if (!extra.ending) extra.ending.emplace("the actor never started");
  return Future<Ending>(extra.ending->future());
}

bool Mailbox::is_killed() const {
  const std::scoped_lock lock(mutex_);
  return extras_ && extras_->kill_reason;
}

void Mailbox::await_supervisor() {
  if (supervision_ && !is_closed_ && !supervision_->restart)
    supervision_->restart = runtime_->activity->begin();
}

Ending Mailbox::true_ending(Ending ending) const {
  const std::scoped_lock lock(mutex_);
  if (extras_ && extras_->kill_reason) return {*extras_->kill_reason, true};
  return ending;
}

caf::actor_addr Mailbox::end(const Ending& ending) {
  std::list<Entry> continuations;
  Lock lock(mutex_);
  const caf::actor actor = std::move(actor_);
  const caf::actor_addr parent = std::move(parent_);
  const Extras old = std::exchange(extras(), {.last_ending = ending});
  // After an orderly end, an answer that was passed on to another actor may still come.
  if (!ending.is_failure) extras_->deferred = old.deferred;
  if (ending.is_failure) await_supervisor();
  instance_ = 0;
  is_awake_ = false;
  for (auto next = entries_.begin(); next != entries_.end();) {
    if (const auto entry = next++; std::holds_alternative<Continuation>(*entry))
      continuations.splice(continuations.end(), entries_, entry);
  }
  lock.unlock();

  for (const Id call : ending.is_failure ? old.deferred : std::set<Id>()) {
    runtime_->mail.send(maker_of(call),
                        Unanswered{call, 0, unanswered_text(handle_, ending.reason)});
  }
  if (old.ending) old.ending->set(Box::of([&] { return ending; }));
  return parent;
}

void Mailbox::close(const std::string& reason) {
  Lock lock(mutex_);
  is_closed_ = true;
  const std::list<Entry> backlog = std::exchange(entries_, {});
  const Activity::Token restart = supervision_ ? std::move(supervision_->restart) : nullptr;
  const auto attached = extras_ ? std::exchange(extras_->attached, {}) : std::nullopt;
  lock.unlock();
  kill(0, reason);
  for (const Entry& entry : backlog) {
    if (const auto* delivery = std::get_if<Delivery>(&entry))
      turn_away(*runtime_, delivery->message, unanswered_text(handle_, reason), false);
  }
}

// -- Entries -------------------------------------------------------------------------------------

bool Mailbox::push(Delivery& delivery) {
  const auto broadcast = delivery.broadcast;
  const bool is_ask = delivery.message.kind == Deliver::Kind::ask;
  Lock lock(mutex_);
  if (is_closed_) return false;
  entries_.emplace_back(std::move(delivery));
  // The asker may be blocking, and so may just have closed a cycle.
  if (is_ask && is_paused()) {
    start_probe(lock, false);
  } else {
    wake(lock);
  }
  if (broadcast) wake_when_ready(*broadcast);
  return true;
}

bool Mailbox::push(Id instance, Continuation& continuation) {
  Lock lock(mutex_);
  if (is_closed_ || instance != instance_) return false;
  entries_.emplace_back(std::move(continuation));
  wake(lock);
  return true;
}

// The entry stays, so that messages are acknowledged in order.
void Mailbox::withdraw(Id message) {
  const std::scoped_lock lock(mutex_);
  for (Entry& entry : entries_) {
    auto* delivery = std::get_if<Delivery>(&entry);
    if (delivery == nullptr || delivery->message.id != message) continue;
    delivery->is_withdrawn = true;
    return;
  }
}

bool Mailbox::has_turn() const {
  if (entries_.empty() || is_paused() || (extras_ && extras_->kill_reason)) return false;
  const auto* delivery = std::get_if<Delivery>(&entries_.front());
  return delivery == nullptr || !delivery->broadcast || delivery->broadcast->is_ready();
}

void Mailbox::wake(Lock& lock) {
  std::optional<AnyPromise> unpaused;
  if (extras_ && !is_paused()) unpaused.swap(extras_->unpaused);
  caf::actor actor;
  if (!is_awake_ && actor_ && has_turn()) {
    is_awake_ = true;
    actor = actor_;
  }
  lock.unlock();
  if (actor) caf::anon_send(actor, Wake{});
  if (unpaused) unpaused->set({});
}

void Mailbox::wake_when_ready(const AnyFuture& future) {
  future.observe([mailbox = weak_from_this()](const AnyFuture&) {
    if (const auto kept = mailbox.lock()) {
      Lock lock(kept->mutex_);
      kept->wake(lock);
    }
  });
}

std::optional<Mailbox::Entry> Mailbox::begin_turn() {
  const std::scoped_lock lock(mutex_);
  if (!has_turn()) return std::nullopt;
  std::optional entry(std::move(entries_.front()));
  entries_.pop_front();
  return entry;
}

void Mailbox::end_turn() {
  Lock lock(mutex_);
  is_awake_ = false;
  if (extras_) {
    std::erase_if(extras_->awaited_rooms, [](const auto& room) { return room.second.is_ready(); });
    if (extras_->excused_turns > 0) --extras_->excused_turns;
    extras_->probes_seen.clear();
  }
  is_paused() ? start_probe(lock, false) : wake(lock);
}

void Mailbox::acknowledge(const Deliver& message) {
  {
    const std::scoped_lock lock(mutex_);
    const auto* next = has_turn() ? std::get_if<Delivery>(&entries_.front()) : nullptr;
    unacknowledged_bytes_ += message.bytes;
    if (next != nullptr && next->message.channel == message.channel &&
        unacknowledged_bytes_ < runtime_->options.mailbox_bytes / 16) {
      return;
    }
    unacknowledged_bytes_ = 0;
  }
  runtime_->mail.send(maker_of(message.id), Taken{message.channel, message.id});
}

void Mailbox::defer(Id call) {
  const std::scoped_lock lock(mutex_);
  extras().deferred.insert(call);
}

bool Mailbox::take_deferred(Id call) {
  const std::scoped_lock lock(mutex_);
  return extras().deferred.erase(call) > 0;
}

}  // namespace troupe::rpc
