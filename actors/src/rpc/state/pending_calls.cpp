#include "rpc/state/pending_calls.hpp"

namespace troupe::rpc {

std::exception_ptr PendingCalls::add(Id id, Entry entry, bool waits) {
  std::unique_lock lock(mutex_);
  while (waits && !has_room_for(entry) && mail_->is_live(entry.callee)) {
    if (!room_made_) room_made_.emplace();
    const AnyFuture room = room_made_->future();
    lock.unlock();
    first_settled({room, entry.promise.future()}).result();
    if (entry.promise.future().is_ready())
      throw TimeoutError("the call of {} timed out behind earlier calls", entry.description);
    lock.lock();
  }
  if (!mail_->is_live(entry.callee)) return loss_of(entry);
  if (entry.cost > 0) windows_[{entry.callee, entry.level}] += entry.cost;
  entries_.emplace(id, std::move(entry));
  return nullptr;
}

bool PendingCalls::has_room_for(const Entry& entry) const {
  const auto used = windows_.find({entry.callee, entry.level});
  return used == windows_.end() || used->second + entry.cost <= window_bytes;
}

std::exception_ptr PendingCalls::loss_of(const Entry& entry) const {
  return std::make_exception_ptr(
      NodeError("the call of {} failed: {}", entry.description, mail_->loss_of(entry.callee)));
}

std::optional<PendingCalls::Entry> PendingCalls::take(Id id) {
  const std::scoped_lock lock(mutex_);
  auto node = entries_.extract(id);
  if (!node) return std::nullopt;
  release(node.mapped());
  return std::move(node.mapped());
}

void PendingCalls::make_room(Id id) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = entries_.find(id); found != entries_.end()) release(found->second);
}

void PendingCalls::release(Entry& entry) {
  if (entry.cost == 0) return;
  const auto window = windows_.find({entry.callee, entry.level});
  window->second -= std::exchange(entry.cost, 0);
  if (window->second == 0) windows_.erase(window);
  if (room_made_) std::exchange(room_made_, std::nullopt)->set({});
}

void PendingCalls::abandon(Id id) {
  Activity::Token token;
  const std::scoped_lock lock(mutex_);
  if (const auto found = entries_.find(id); found != entries_.end())
    token = std::move(found->second.token);
}

void PendingCalls::fail_lost() {
  std::vector<Id> doomed;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, entry] : entries_) {
      if (!mail_->is_live(entry.callee)) doomed.push_back(id);
    }
  }
  for (const Id id : doomed) {
    if (const auto entry = take(id)) entry->promise.fail(loss_of(*entry));
  }
}

int64_t PendingCalls::count() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(entries_);
}

std::vector<std::string> PendingCalls::awaited(std::optional<WorkerId> callee) const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> descriptions;
  for (const auto& [id, entry] : entries_) {
    if (entry.token && callee.value_or(entry.callee) == entry.callee)
      descriptions.push_back(entry.description);
  }
  return descriptions;
}

}  // namespace troupe::rpc
