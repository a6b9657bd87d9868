#include "timeline.hpp"

#include "troupe/tensor/random.hpp"

namespace troupe::test {

Timeline::Timeline(uint64_t seed, std::function<void()> between)
    : random_(seed), between_(std::move(between)) {}

Timeline::~Timeline() {
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  for (Runner& runner : runners_) {
    runner.turn.notify_one();
    runner.thread.join();
  }
  lifetime_.reset();
}

Timeline::Delay Timeline::draw_delay(Delay longest) {
  const Delay bound = draw(4) == 0 ? longest : longest / 10;
  return Delay(1 + draw(std::max<int64_t>(bound.count(), 1)));
}

void Timeline::post(rpc::Time time, std::function<void()> event) {
  events_.emplace(std::max(time, now_), std::move(event));
}

void Timeline::run(rpc::Time end, std::function<bool()> is_done) {
  end_ = end;
  is_done_ = std::move(is_done);
  hand_over(outside_, idle_runner());
}

void Timeline::run_events(Runner& self) {
  while (!is_closing_) {
    between_();
    Runner* next = std::exchange(resumed_, nullptr);
    if (next == nullptr && (is_done_() || events_.empty() || events_.begin()->first > end_))
      next = &outside_;
    if (next != nullptr) {
      idle_.push_back(&self);
      hand_over(self, *next);
      continue;
    }
    const auto event = events_.extract(events_.begin());
    now_ = event.key();
    const UseRandomKey key(random_());  // Or random numbers would depend on the thread.
    event.mapped()();
  }
}

Timeline::Runner& Timeline::idle_runner() {
  if (idle_.empty()) {
    Runner& runner = *idle_.emplace_back(&runners_.emplace_back());
    runner.thread = std::thread([this, &runner] {
      {
        std::unique_lock lock(mutex_);
        await_turn(runner, lock);
      }
      run_events(runner);
    });
  }
  Runner& runner = *idle_.back();
  idle_.pop_back();
  return runner;
}

void Timeline::hand_over(Runner& self, Runner& next) {
  std::unique_lock lock(mutex_);
  running_ = &next;
  next.turn.notify_one();
  await_turn(self, lock);
}

void Timeline::await_turn(Runner& self, std::unique_lock<std::mutex>& lock) {
  self.turn.wait(lock, [&] { return running_ == &self || is_closing_; });
}

void Timeline::wait(const rpc::AnyFuture& future, std::optional<rpc::Duration> limit) {
  if (!is_interrupted_) {
    const uint64_t id = ++waits_;
    Runner& self = *(waiting_[id] = running_);
    future.observe([this, id, lifetime = std::weak_ptr(lifetime_)](const rpc::AnyFuture&) {
      if (!lifetime.expired())
        post(now_ + draw_delay(std::chrono::microseconds(100)), [this, id] { resume(id); });
    });
    if (limit && *limit < std::chrono::years(100)) post(now_ + *limit, [this, id] { resume(id); });
    hand_over(self, idle_runner());
  }
  if (is_interrupted_ && !future.is_ready()) throw Error("the simulation has ended");
}

void Timeline::resume(uint64_t wait) {
  if (const auto entry = waiting_.extract(wait)) resumed_ = entry.mapped();
}

void Timeline::interrupt_waits() {
  is_interrupted_ = true;
  for (const auto& [id, runner] : waiting_) post(now_, [this, id = id] { resume(id); });
}

}  // namespace troupe::test
