#include "net/event_loop.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <sys/eventfd.h>

#include "net/deadline.hpp"

namespace troupe::actors {

namespace {

/// Whether the calling thread holds the `turn` of some loop.
thread_local bool has_turn = false;

}  // namespace

struct EventLoop::Impl {
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds poll_time{100};

  asio::io_context io{1};
  std::mutex turn;  // Held by whichever thread runs a task.
  std::mutex mutex;
  std::vector<std::function<void()>> next, running;
  // For `run_next`. Asio's `post` wakes the thread while holding a lock that the thread needs.
  asio::posix::stream_descriptor wake_up{io, new_eventfd().release()};
  uint64_t wake_ups = 0;
  std::atomic<bool> may_poll = false;
  Clock::time_point last_event, no_polling_until;
  Clock::duration pause{};
  int64_t quick_yields = 100;  // Since the last slow one.
  std::jthread thread{[this] {
    await_wake_up();
    while (io.run_one() > 0) {
      const bool is_brisk = may_poll && Clock::now() - last_event < poll_time;
      run_all_next();
      last_event = Clock::now();
      if (is_brisk && last_event > no_polling_until) poll();
    }
  }};

  void poll() {
    for (Clock::time_point now = last_event; now - last_event < poll_time;) {
      if (io.poll_one() > 0) {
        run_all_next();
        now = last_event = Clock::now();
        continue;
      }
      const Clock::time_point before = Clock::now();
      std::this_thread::yield();
      now = Clock::now();
      if (now - before > 10 * poll_time) {
        back_off(now, now - before);
        return;
      }
      ++quick_yields;
    }
  }

  // A thread that yields to long work gets its core back late, where a sleeping one would have been
  // woken at once. So polling stops, and for ever longer if the core stays contested.
  void back_off(Clock::time_point now, Clock::duration delay) {
    const bool is_contested = std::exchange(quick_yields, 0) < 100;
    pause = is_contested
                ? std::min<Clock::duration>(8 * std::max(pause, delay), std::chrono::seconds(2))
                : delay;
    no_polling_until = now + pause;
  }

  void await_wake_up() {
    wake_up.async_read_some(asio::buffer(&wake_ups, sizeof wake_ups),
                            [this](auto...) { await_wake_up(); });
  }

  void run_all_next() {
    for (std::unique_lock lock(mutex); !next.empty(); lock.lock()) {
      running.swap(next);
      lock.unlock();
      take_turn([this] {
        for (const auto& task : running) task();
        running.clear();
      });
    }
  }

  void take_turn(const auto& task) {
    const std::scoped_lock lock(turn);
    run_in_turn(task);
  }

  static void run_in_turn(const auto& task) {
    has_turn = true;
    task();
    has_turn = false;
  }
};

EventLoop::EventLoop() : impl_(std::make_unique<Impl>()) {}
EventLoop::~EventLoop() { stop(); }

void EventLoop::post(std::function<void()> task, std::chrono::milliseconds delay) {
  auto run = [impl = impl_.get(), task = std::move(task)] { impl->take_turn(task); };
  if (delay.count() <= 0) {
    asio::post(impl_->io, std::move(run));
    return;
  }
  const auto timer = std::make_shared<asio::steady_timer>(impl_->io, delay);
  timer->async_wait([timer, run = std::move(run)](std::error_code) { run(); });
}

void EventLoop::run_next(std::function<void()> task) {
  std::unique_lock lock(impl_->mutex);
  impl_->next.push_back(std::move(task));
  lock.unlock();
  if (std::this_thread::get_id() != impl_->thread.get_id())
    ::eventfd_write(impl_->wake_up.native_handle(), 1);
}

bool EventLoop::run_here_if_idle(const std::function<void()>& task) {
  if (has_turn) return false;
  const std::unique_lock lock(impl_->turn, std::try_to_lock);
  if (lock) Impl::run_in_turn(task);
  return lock.owns_lock();
}

void EventLoop::poll_when_busy() { impl_->may_poll = true; }

void EventLoop::stop() {
  impl_->io.stop();
  if (impl_->thread.joinable()) impl_->thread.join();
}

struct IoWatcher::State {
  asio::posix::stream_descriptor descriptor;
  std::function<void(Ready)> on_ready;
  EventLoop::Impl* loop;
  std::array<bool, 2> is_awaited{};
};

IoWatcher::IoWatcher(EventLoop& loop, int descriptor, std::function<void(Ready)> on_ready)
    : state_(new State{{loop.impl_->io, descriptor}, std::move(on_ready), loop.impl_.get()}) {}

IoWatcher::~IoWatcher() { static_cast<void>(state_->descriptor.release()); }

void IoWatcher::await(Ready ready) {
  using Stream = asio::posix::stream_descriptor;
  bool& is_awaited = state_->is_awaited[static_cast<size_t>(ready)];
  if (std::exchange(is_awaited, true)) return;
  state_->descriptor.async_wait(ready == Ready::to_read ? Stream::wait_read : Stream::wait_write,
                                [state = state_, &is_awaited, ready](std::error_code) {
                                  state->loop->take_turn([&] {
                                    is_awaited = false;
                                    if (state->descriptor.is_open()) state->on_ready(ready);
                                  });
                                });
}

}  // namespace troupe::actors
