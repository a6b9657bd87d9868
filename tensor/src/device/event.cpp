#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "troupe/tensor/device_queue.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe {
namespace {

/// A thread that calls back when markers are reached. It polls, because the device's own callbacks
/// must not free a tensor, hold up their queue, and never come once the device has failed.
class MarkerWatch {
 public:
  /// Never destroyed, since its thread outlives `main`.
  static MarkerWatch& instance() {
    static auto* const watch = new MarkerWatch;
    return *watch;
  }

  void add(std::shared_ptr<const Marker> marker, Event::Callback callback) {
    const std::scoped_lock lock(mutex_);
    added_.push_back({std::move(marker), std::move(callback)});
    changed_.notify_one();
  }

 private:
  struct Entry {
    std::shared_ptr<const Marker> marker;
    Event::Callback callback;
  };

  MarkerWatch() { std::thread(&MarkerWatch::run, this).detach(); }

  [[noreturn]] void run() {
    constexpr std::chrono::microseconds pause(50);
    for (std::list<Entry> open;;) {
      {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return !open.empty() || !added_.empty(); });
        open.splice(open.end(), added_);
      }
      if (open.remove_if(finish) == 0) std::this_thread::sleep_for(pause);
    }
  }

  static bool finish(const Entry& entry) {
    std::exception_ptr error;
    try {
      if (!entry.marker->is_reached()) return false;
    } catch (...) {
      error = std::current_exception();
    }
    try {
      entry.callback(error);
    } catch (...) {
      fmt::print(stderr, "troupe: an event's callback threw: {}\n", current_error());
    }
    return true;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Entry> added_;
};

}  // namespace

struct Event::State {
  std::mutex mutex;
  std::condition_variable changed;
  bool issued = false;
  std::exception_ptr error;  // This and the marker are fixed once `issued` is set.
  std::shared_ptr<const Marker> marker;
  std::vector<std::function<void()>> callbacks;
};

Event::Event() : state_(std::make_shared<State>()) {}

void Event::complete(const std::exception_ptr& error) const { settle(error, nullptr); }

void Event::complete_at(std::shared_ptr<const Marker> marker) const {
  settle(nullptr, std::move(marker));
}

void Event::settle(const std::exception_ptr& error, std::shared_ptr<const Marker> marker) const {
  const std::shared_ptr<State> state = state_;  // Whoever waits may destroy this handle at once.
  std::vector<std::function<void()>> callbacks;
  {
    const std::scoped_lock lock(state->mutex);
    if (std::exchange(state->issued, true)) return;
    state->error = error;
    state->marker = std::move(marker);
    callbacks.swap(state->callbacks);
  }
  state->changed.notify_all();

  std::exception_ptr thrown;  // Held back, since a callback that never ran could hang its owner.
  for (const auto& callback : callbacks) {
    try {
      callback();
    } catch (...) {
      if (!thrown) thrown = std::current_exception();
    }
  }
  if (thrown) std::rethrow_exception(thrown);
}

Event Event::issued() const {
  Event event = *this;
  event.awaits_device_ = false;
  return event;
}

std::shared_ptr<const Marker> Event::marker() const {
  const std::scoped_lock lock(state_->mutex);
  return awaits_device_ ? state_->marker : nullptr;
}

bool Event::is_complete() const {
  if (const std::scoped_lock lock(state_->mutex); !state_->issued) return false;
  const auto last = marker();
  try {
    return !last || last->is_reached();
  } catch (const Error&) {
    return true;  // With the device's error, which `wait` throws.
  }
}

void Event::wait() const {
  {
    std::unique_lock lock(state_->mutex);
    state_->changed.wait(lock, [this] { return state_->issued; });
  }
  if (state_->error) std::rethrow_exception(state_->error);
  if (const auto last = marker()) last->synchronize();
}

void Event::then(Callback callback) const {
  auto when_issued = [state = state_.get(), awaits_device = awaits_device_,
                      callback = std::move(callback)]() mutable {
    if (awaits_device && state->marker) {
      MarkerWatch::instance().add(state->marker, std::move(callback));
    } else {
      callback(state->error);
    }
  };
  if (const std::scoped_lock lock(state_->mutex); !state_->issued) {
    state_->callbacks.emplace_back(std::move(when_issued));
    return;
  }
  when_issued();
}

}  // namespace troupe
