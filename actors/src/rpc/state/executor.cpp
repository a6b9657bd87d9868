#include "rpc/state/executor.hpp"

namespace troupe::rpc {

void Executor::start(Node& node) {
  const std::scoped_lock lock(mutex_);
  node_ = &node;
}

void Executor::stop() {
  std::vector<std::deque<Queued>> dropped;  // Freed outside the lock, since that may fail promises.
  const std::scoped_lock lock(mutex_);
  node_ = nullptr;
  idle_.clear();
  dropped.reserve(lanes_.size());
  for (auto& [id, lane] : lanes_) dropped.push_back(std::exchange(lane.queue, {}));
}

bool Executor::run(LaneId lane, Task task) {
  const auto queued = std::make_shared<Queued>(Queued{activity_->begin(), std::move(task)});
  std::unique_lock lock(mutex_);
  if (node_ == nullptr) return false;
  if (const auto busy = lanes_.find(lane);
      lane != at_once && busy != lanes_.end() && busy->second.running == width_) {
    busy->second.queue.push_back(std::move(*queued));
    return true;
  }
  if (busy_ == max_threads) {
    throw Error("the calls nest too deep: {} threads of one worker are waiting", max_threads);
  }
  if (idle_.empty()) idle_.push_back(node_->new_stream());
  const StreamPtr stream = std::move(idle_.back());
  idle_.pop_back();
  ++lanes_[lane].running;
  ++busy_;
  stream->enqueue([this, lane, queued, stream] { drain(lane, std::move(*queued), stream); });
  return true;
}

void Executor::drain(LaneId lane, Queued queued, const StreamPtr& stream) {
  while (true) {
    std::exchange(queued.task, nullptr)();
    const std::scoped_lock lock(mutex_);
    Lane& own = lanes_[lane];
    if (own.queue.empty()) {
      if (--own.running == 0) lanes_.erase(lane);
      if (node_ != nullptr && std::ssize(idle_) < 2 * width_) idle_.push_back(stream);
      --busy_;
      return;
    }
    queued = std::move(own.queue.front());
    own.queue.pop_front();
  }
}

}  // namespace troupe::rpc
