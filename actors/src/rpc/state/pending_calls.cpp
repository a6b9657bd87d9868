#include "rpc/state/pending_calls.hpp"

namespace troupe::rpc {
namespace {

void fail_as_lost(const PendingCalls::Entry& call, const std::string& cause) {
  call.promise.fail(
      std::make_exception_ptr(NodeError("the call of {} failed: {}", call.description, cause)));
}

}  // namespace

bool PendingCalls::add(Id id, Entry entry, bool waits) {
  const std::pair window(entry.callee, entry.level);
  const auto is_decided = [&] {
    const auto used = windows_.find(window);
    return !waits || used == windows_.end() || used->second + entry.cost <= window_bytes ||
           lost_.contains(entry.callee);
  };
  std::unique_lock lock(mutex_);
  if (!entry.deadline) {
    changed_.wait(lock, is_decided);
  } else if (!changed_.wait_until(lock, *entry.deadline, is_decided)) {
    throw TimeoutError("the call of {} timed out behind earlier calls", entry.description);
  }
  if (const auto lost = lost_.find(entry.callee); lost != lost_.end()) {
    lock.unlock();
    fail_as_lost(entry, lost->second);
    return false;
  }
  if (entry.cost > 0) windows_[window] += entry.cost;
  if (entry.deadline) deadlines_.emplace(*entry.deadline, id);
  entries_.emplace(id, std::move(entry));
  return true;
}

std::optional<PendingCalls::Entry> PendingCalls::take(Id id) {
  const std::scoped_lock lock(mutex_);
  auto node = entries_.extract(id);
  if (!node) return std::nullopt;
  Entry& entry = node.mapped();
  release(entry);
  if (entry.deadline) deadlines_.erase({*entry.deadline, id});
  return std::move(entry);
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
  changed_.notify_all();
}

std::optional<PendingCalls::Clock::time_point> PendingCalls::expire() {
  std::unique_lock lock(mutex_);
  while (!deadlines_.empty() && deadlines_.begin()->first <= Clock::now()) {
    Entry& entry = entries_.at(deadlines_.extract(deadlines_.begin()).value().second);
    const Entry late{.token = std::move(entry.token),
                     .promise = entry.promise,
                     .description = entry.description};
    lock.unlock();
    late.promise.fail(
        std::make_exception_ptr(TimeoutError("the call of {} timed out", late.description)));
    lock.lock();
  }
  if (deadlines_.empty()) return std::nullopt;
  return deadlines_.begin()->first;
}

void PendingCalls::lose(int callee, const std::string& cause) {
  std::vector<Id> doomed;
  {
    const std::scoped_lock lock(mutex_);
    lost_.emplace(callee, cause);
    changed_.notify_all();
    for (const auto& [id, entry] : entries_) {
      if (entry.callee == callee) doomed.push_back(id);
    }
  }
  for (const Id id : doomed) {
    if (const auto entry = take(id)) fail_as_lost(*entry, cause);
  }
}

int64_t PendingCalls::count() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(entries_);
}

}  // namespace troupe::rpc
