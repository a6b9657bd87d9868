// How a `Mailbox` pauses its actor, and finds cycles of paused actors.

#include <algorithm>

#include "rpc/mailboxes/mailbox.hpp"
#include "rpc/messaging/channels.hpp"

namespace troupe::rpc {
namespace {

constexpr Duration probe_interval(1000);
constexpr Duration longest_patience(64'000);

}  // namespace

bool Mailbox::is_paused() const {
  return extras_ && extras_->excused_turns == 0 &&
         std::ranges::any_of(extras_->awaited_rooms,
                             [](const auto& room) { return !room.second.is_ready(); });
}

// Messages leave a channel in order, so the latest one stands for all.
void Mailbox::pause(const ActorHandle& receiver, const AnyFuture& room) {
  {
    const std::scoped_lock lock(mutex_);
    extras().awaited_rooms.insert_or_assign(receiver, room);
  }
  wake_when_ready(room);
}

void Mailbox::note_ask(const ActorHandle& receiver, const AnyFuture& answer) {
  Lock lock(mutex_);
  const auto place = extras().asked.insert(receiver);
  const Id instance = instance_;
  lock.unlock();
  answer.observe([mailbox = weak_from_this(), place, instance](const AnyFuture&) {
    const auto kept = mailbox.lock();
    if (!kept) return;
    const std::scoped_lock again(kept->mutex_);
    if (kept->instance_ == instance) kept->extras_->asked.erase(place);
  });
}

bool Mailbox::is_excused() const {
  const std::scoped_lock lock(mutex_);
  return extras_ && extras_->excused_turns > 0;
}

void Mailbox::await_room() {
  Lock lock(mutex_);
  extras().probes_seen.clear();
  if (!is_paused()) return;
  const AnyFuture unpaused = extras_->unpaused.emplace().future();
  start_probe(lock, false);
  unpaused.result();
}

void Mailbox::begin_wait(const AnyPromise& interrupt) {
  Lock lock(mutex_);
  extras().interrupt = interrupt;
  extras_->waiting_since = runtime_->platform->now();
  interrupt_if_killed(lock);
}

void Mailbox::end_wait() {
  const std::scoped_lock lock(mutex_);
  extras().interrupt.reset();
}

void Mailbox::interrupt_if_killed(Lock& lock) {
  const std::optional<AnyPromise> interrupt = extras_->interrupt;
  const std::optional<std::string> reason = extras_->kill_reason;
  lock.unlock();
  if (interrupt && reason)
    interrupt->fail(std::make_exception_ptr(CancelledError("the actor is killed: {}", *reason)));
}

void Mailbox::start_probe(Lock& lock, bool is_repeated) {
  if (!std::exchange(extras_->has_probe_timer, true)) {
    runtime_->timers.add(probe_interval, [mailbox = weak_from_this()] {
      const auto kept = mailbox.lock();
      if (!kept) return;
      Lock again(kept->mutex_);
      kept->extras_->has_probe_timer = false;
      kept->extras_->probes_seen.clear();
      if (kept->is_paused()) kept->start_probe(again, true);
    });
  }
  forward(lock, {.id = runtime_->mail.new_id(), .origin = key(), .is_repeated = is_repeated});
}

void Mailbox::forward(Lock& lock, CycleProbe probe) {
  std::set<ActorHandle> awaited;
  for (const auto& [receiver, room] : extras_->awaited_rooms) {
    if (is_paused() && !room.is_ready()) awaited.insert(receiver);
  }
  if (!is_paused()) awaited.insert(extras_->asked.begin(), extras_->asked.end());
  lock.unlock();
  for (const ActorHandle& receiver : awaited) {
    const auto address = runtime_->channels->address_of(receiver);
    if (!address) continue;
    probe.mailbox = address->mailbox;
    runtime_->mail.send(address->worker, probe);
  }
}

void Mailbox::receive(const CycleProbe& probe) {
  Lock lock(mutex_);
  if (maker_of(probe.id) == runtime_->mail.self() && probe.origin == key()) {
    if (is_paused()) extras_->excused_turns = std::ssize(entries_) + 1;
    wake(lock);
    return;
  }
  if (!is_paused() && !(extras_ && extras_->interrupt)) return;
  Extras& extra = extras();
  if (!is_paused() && probe.is_repeated &&
      runtime_->platform->now() - extra.waiting_since >= extra.patience) {
    extra.patience = std::min(2 * extra.patience, longest_patience);
    runtime_->mail.send(maker_of(probe.id), CycleProbe{probe.id, probe.origin, probe.origin});
  } else if (extra.probes_seen.insert(probe.id).second) {
    forward(lock, probe);
  }
}

}  // namespace troupe::rpc
