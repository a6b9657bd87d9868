#include "rpc/mailboxes/mailboxes.hpp"

#include <algorithm>
#include <ranges>

#include "rpc/calls/payload.hpp"
#include "rpc/messaging/broadcasts.hpp"

namespace troupe::rpc {

std::shared_ptr<Mailbox> Mailboxes::find(std::string_view key) const {
  const std::scoped_lock lock(mutex_);
  const auto found = mailboxes_.find(key);
  return found == mailboxes_.end() ? nullptr : found->second;
}

std::shared_ptr<Mailbox> Mailboxes::open(const std::string& name) {
  auto mailbox =
      std::make_shared<Mailbox>(*runtime_, ActorHandle{rank_of(runtime_->mail.self()), name});
  const std::scoped_lock lock(mutex_);
  if (runtime_->is_stopped()) throw Error("RPC has ended");
  if (!mailboxes_.emplace(mailbox->key(), mailbox).second)
    throw InputError("there is an actor called '{}' already", name);
  return mailbox;
}

std::shared_ptr<Mailbox> Mailboxes::open(const std::string& key, const ActorHandle& actor,
                                         WorkerId home) {
  auto mailbox = std::make_shared<Mailbox>(*runtime_, actor, key);
  const std::scoped_lock lock(mutex_);
  if (!runtime_->mail.is_live(home)) throw NodeError(runtime_->mail.loss_of(home));
  homes_.emplace(key, home);
  return mailboxes_.emplace(mailbox->key(), mailbox).first->second;
}

void Mailboxes::close(const std::string& key, const std::string& reason) {
  std::unique_lock lock(mutex_);
  const auto entry = mailboxes_.extract(key);
  homes_.erase(key);
  lock.unlock();
  if (entry) entry.mapped()->close(reason);
}

void Mailboxes::retire(Mailbox& mailbox, const Ending& ending) {
  if (mailbox.handle().is_supervised) return;
  const std::scoped_lock lock(mutex_);
  mailboxes_.erase(mailbox.key());
  remember_locked(mailbox.key(), ending);
}

void Mailboxes::remember(const std::string& name, const Ending& ending) {
  const std::scoped_lock lock(mutex_);
  remember_locked(name, ending);
}

void Mailboxes::remember_locked(const std::string& name, const Ending& ending) {
  Remembered& latest = endings_[ended_.emplace_back(name)];
  latest = {ending, latest.count + 1};
  if (ended_.size() <= most_endings) return;
  if (const auto oldest = endings_.find(ended_.front()); --oldest->second.count == 0)
    endings_.erase(oldest);
  ended_.pop_front();
}

std::optional<Ending> Mailboxes::last_ending(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = endings_.find(name);
  return found == endings_.end() ? std::nullopt : std::optional(found->second.ending);
}

std::string Mailboxes::describe_absence(const std::string& name) const {
  const std::optional<Ending> ending = last_ending(name);
  return fmt::format("there is no actor called '{}'; {}", name,
                     ending ? "it has ended: " + ending->reason : "it may have ended");
}

std::vector<std::shared_ptr<Mailbox>> Mailboxes::all() const {
  const std::scoped_lock lock(mutex_);
  const auto values = std::views::values(mailboxes_);
  return {values.begin(), values.end()};
}

std::pair<int64_t, std::vector<ActorStatus>> Mailboxes::statuses(size_t most) const {
  std::vector<ActorStatus> statuses;
  std::set<Id> parents;
  for (const auto& mailbox : all()) {
    if (ActorStatus status = mailbox->status(); status.id != 0) {
      parents.insert(status.parent);
      statuses.push_back(std::move(status));
    }
  }
  const int64_t count = std::ssize(statuses);
  std::ranges::sort(statuses, std::greater(), [&](const ActorStatus& status) {
    return std::tuple(parents.contains(status.id), status.messages, ~status.id);
  });
  statuses.resize(std::min(most, statuses.size()));
  return {count, std::move(statuses)};
}

void Mailboxes::deliver(Deliver message) {
  const auto mailbox = find(message.mailbox);
  if (message.kind == Deliver::Kind::kill) {
    if (mailbox) mailbox->kill(0, was_killed);
    return;
  }
  Delivery delivery{
      .references = adopt(*runtime_, message.payload),
      .context = runtime_->contexts.enter(message.scope.context, maker_of(message.id))};
  if (mailbox && message.broadcast != 0)
    delivery.broadcast = runtime_->broadcasts->fetch(message.broadcast);
  delivery.message = std::move(message);
  if (mailbox && mailbox->push(delivery)) return;
  const std::string& key = delivery.message.mailbox;
  turn_away(*runtime_, delivery.message,
            is_supervised_key(key) ? "the actor has ended" : describe_absence(key), true);
}

void Mailboxes::on_change(const Worker& worker) {
  if (worker.is_live()) return;
  std::unique_lock lock(mutex_);
  const auto homes = homes_;
  lock.unlock();
  for (const auto& [key, home] : homes) {
    if (home == id_of(worker)) close(key, "its supervisor's worker is gone");
  }
}

void Mailboxes::on_stop() {
  std::unique_lock lock(mutex_);
  const auto open = std::exchange(mailboxes_, {});
  lock.unlock();
  for (const auto& [key, mailbox] : open) mailbox->close("RPC has ended on its worker");
}

}  // namespace troupe::rpc
