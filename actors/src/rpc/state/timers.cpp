#include "rpc/state/timers.hpp"

#include <algorithm>

namespace troupe::rpc {

Time Timers::after(Duration delay) const {
  return platform_->now() + std::clamp<Duration>(delay, {}, std::chrono::years(100));
}

Timers::Key Timers::add(Duration delay, std::function<void()> task) {
  const std::scoped_lock lock(table_->mutex);
  const Key key(after(delay), ++added_);
  if (is_stopped_) return key;
  table_->tasks.emplace(key, std::move(task));
  set_alarm();
  return key;
}

void Timers::Table::remove(const Key& key) {
  std::unique_lock lock(mutex);
  const auto task = tasks.extract(key);  // Freed outside the lock, since it may hold a promise.
  lock.unlock();
}

void Timers::remove(const Key& key) { table_->remove(key); }

void Timers::limit(const AnyFuture& future, Duration limit, std::string description) {
  const Key key = add(limit, [future, description = std::move(description)] {
    future.abandon(std::make_exception_ptr(TimeoutError("the call of {} timed out", description)));
  });
  future.observe([table = std::weak_ptr(table_), key](const AnyFuture&) {
    if (const auto kept = table.lock()) kept->remove(key);
  });
}

void Timers::set_alarm() {
  if (table_->tasks.empty() || table_->tasks.begin()->first.first >= alarm_) return;
  alarm_ = table_->tasks.begin()->first.first;
  platform_->wake_in(std::chrono::ceil<Duration>(alarm_ - platform_->now()));
}

void Timers::run_due() {
  const Time now = platform_->now();
  std::unique_lock lock(table_->mutex);
  std::vector<std::function<void()>> due;
  for (auto& tasks = table_->tasks; !tasks.empty() && tasks.begin()->first.first <= now;)
    due.push_back(std::move(tasks.extract(tasks.begin()).mapped()));
  if (alarm_ <= now) alarm_ = Time::max();
  set_alarm();
  lock.unlock();
  for (const auto& task : due) task();
}

void Timers::stop() {
  std::map<Key, std::function<void()>> dropped;
  const std::scoped_lock lock(table_->mutex);
  is_stopped_ = true;
  dropped.swap(table_->tasks);
}

}  // namespace troupe::rpc
