#include "rpc/state/executor.hpp"

namespace troupe::rpc {

void Executor::stop() {
  std::vector<std::deque<Queued>> dropped;  // Freed outside the lock, since that may fail promises.
  const std::scoped_lock lock(mutex_);
  platform_ = nullptr;
  idle_.clear();
  dropped.reserve(lanes_.size());
  for (auto& [id, lane] : lanes_) dropped.push_back(std::exchange(lane.queue, {}));
}

bool Executor::run(LaneId lane, Task task) {
  const auto queued = std::make_shared<Queued>(Queued{activity_->begin(), std::move(task)});
  std::unique_lock lock(mutex_);
  if (platform_ == nullptr) return false;
  if (const auto busy = lanes_.find(lane);
      lane != at_once && busy != lanes_.end() && busy->second.running == width_) {
    busy->second.queue.push_back(std::move(*queued));
    return true;
  }
  if (busy_ == max_threads) {
    throw Error("the calls nest too deep: {} threads of one worker are waiting", max_threads);
  }
  if (idle_.empty()) idle_.push_back(platform_->new_thread());
  const Platform::Thread thread = std::move(idle_.back());
  idle_.pop_back();
  ++lanes_[lane].running;
  ++busy_;
  (*thread)([this, lane, queued, thread] { drain(lane, std::move(*queued), thread); });
  return true;
}

int Executor::busy_threads() const {
  const std::scoped_lock lock(mutex_);
  return busy_;
}

void Executor::drain(LaneId lane, Queued queued, const Platform::Thread& thread) {
  while (true) {
    std::exchange(queued.task, nullptr)();
    const std::scoped_lock lock(mutex_);
    Lane& own = lanes_[lane];
    if (own.queue.empty()) {
      if (--own.running == 0) lanes_.erase(lane);
      if (platform_ != nullptr && std::ssize(idle_) < 2 * width_) idle_.push_back(thread);
      --busy_;
      return;
    }
    queued = std::move(own.queue.front());
    own.queue.pop_front();
  }
}

}  // namespace troupe::rpc
