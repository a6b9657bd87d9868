#include "troupe/actors/rpc/future.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <condition_variable>
#include <cstdio>
#include <list>
#include <mutex>

#include "rpc/calls/runtime.hpp"
#include "troupe/tensor/snapshot_scope.hpp"

namespace troupe::rpc {

struct AnyFuture::State {
  struct Callback {
    std::function<void(const AnyFuture&)> run;
    std::shared_ptr<State> until;  ///< If set, the callback is needless once that is ready.
  };

  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    if (!error || is_heard || !if_unheard) return;
    try {
      std::rethrow_exception(error);
    } catch (const CancelledError&) {  // NOLINT(bugprone-empty-catch): the user asked for that.
    } catch (...) {
      if_unheard(current_error());
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::atomic<bool> ready = false;
  Box result;  // These two are fixed once it is ready.
  std::exception_ptr error;
  std::vector<Callback> callbacks;
  bool is_heard = false;
  bool is_cancelled = false;
  std::function<void(const std::string&)> if_unheard;

  static void complete(const AnyFuture& future, Box result, std::exception_ptr error,
                       bool cancels = false) {
    State& state = *future.state_;
    std::unique_lock lock(state.mutex);
    if (state.ready.exchange(true)) return;
    state.result = std::move(result);
    state.error = std::move(error);
    state.is_cancelled = cancels;
    state.is_heard |= is_stopping();  // A worker that leaves knows that it abandons its calls.
    std::vector<Callback> callbacks = std::move(state.callbacks);
    lock.unlock();
    state.changed.notify_all();
    if (!callbacks.empty()) call_back(future, std::move(callbacks));
  }

  /// A callback may complete further futures. Such a chain runs as a loop, since recursion could
  /// overflow the stack.
  static void call_back(const AnyFuture& future, std::vector<Callback> callbacks) {
    using Queue = std::list<std::pair<AnyFuture, std::vector<Callback>>>;
    static thread_local Queue* running = nullptr;
    if (running != nullptr) {
      running->emplace_back(future, std::move(callbacks));
      return;
    }
    Queue due;
    running = &due;
    for (Callback& callback : callbacks) std::exchange(callback, {}).run(future);
    for (; !due.empty(); due.pop_front()) {
      for (Callback& callback : due.front().second)
        std::exchange(callback, {}).run(due.front().first);
    }
    running = nullptr;
  }

  static void add_callback(const AnyFuture& future, Callback callback) {
    State& state = *future.state_;
    std::unique_lock lock(state.mutex);
    if (state.ready) {
      lock.unlock();
      callback.run(future);
      return;
    }
    // A future that stays open may lose one `when_any` after another.
    if (std::has_single_bit(state.callbacks.size())) {
      std::erase_if(state.callbacks,
                    [](const Callback& old) { return old.until && old.until->ready; });
    }
    state.callbacks.push_back(std::move(callback));
  }

  static void sleep(const AnyFuture& future, std::optional<Duration> limit) {
    const std::shared_ptr<Runtime>& worker = UseRuntime::current();
    if (worker && worker->platform->wait(future, limit)) return;
    State& state = *future.state_;
    std::unique_lock lock(state.mutex);
    const auto is_ready = [&] { return state.ready.load(); };
    if (!limit) {
      state.changed.wait(lock, is_ready);
      return;
    }
    state.changed.wait_for(lock, std::min<Duration>(*limit, std::chrono::years(100)), is_ready);
  }

  static void block(const AnyFuture& future, std::optional<Duration> limit) {
    const WaitObserver* observer = wait_observer;
    if (observer == nullptr) {
      sleep(future, limit);
      return;
    }
    const AnyPromise woken;
    future.observe_until(woken.future(), [woken](const AnyFuture&) { woken.set({}); });
    observer->begin_wait(woken);
    sleep(woken.future(), limit);
    observer->end_wait();
    woken.set({});
    woken.future().result();
  }
};

AnyFuture AnyFuture::ready(Box result) {
  AnyFuture future(std::make_shared<State>());
  future.state_->ready = true;
  future.state_->result = std::move(result);
  return future;
}

bool AnyFuture::is_ready() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->ready;
}

bool AnyFuture::wait_for(Duration limit) const {
  if (!is_ready() && limit > Duration::zero()) {
    expect_may_block("wait_for", "the future");
    State::block(*this, limit);
  }
  if (!is_ready()) return false;
  Snapshots::catch_up();
  return true;
}

const Box& AnyFuture::result() const {
  if (!is_ready()) {
    expect_may_block("wait", "the future");
    State::block(*this, std::nullopt);
  }
  const std::scoped_lock lock(state_->mutex);
  state_->is_heard = true;
  if (state_->error) std::rethrow_exception(state_->error);
  return state_->result;
}

const Box& AnyFuture::await() const {
  const Box& box = result();
  Snapshots::catch_up();
  return box;
}

std::exception_ptr AnyFuture::error() const {
  const std::scoped_lock lock(state_->mutex);
  state_->is_heard |= state_->ready;
  return state_->error;
}

void AnyFuture::if_unheard(std::function<void(const std::string&)> handler) const {
  const std::scoped_lock lock(state_->mutex);
  state_->if_unheard = std::move(handler);
}

void AnyFuture::report_if_unheard(const char* subject) const {
  if_unheard([subject](const std::string& error) {
    const std::string line =
        fmt::format("troupe: {} has failed, and nobody asked: {}\n", subject, printable(error));
    std::fputs(line.c_str(), stderr);
  });
}

void AnyFuture::on_ready(std::function<void(const AnyFuture&)> callback) const {
  {
    const std::scoped_lock lock(state_->mutex);
    state_->is_heard = true;
  }
  observe(std::move(callback));
}

void AnyFuture::observe(std::function<void(const AnyFuture&)> callback) const {
  State::add_callback(*this, {std::move(callback)});
}

void AnyFuture::observe_until(const AnyFuture& other,
                              std::function<void(const AnyFuture&)> callback) const {
  State::add_callback(*this, {std::move(callback), other.state_});
}

void AnyFuture::abandon(std::exception_ptr error) const {
  State::complete(*this, {}, std::move(error));
}

void AnyFuture::cancel() const {
  if (is_ready()) return;
  State::complete(*this, {}, std::make_exception_ptr(CancelledError("it was cancelled")), true);
}

bool AnyFuture::is_cancelled() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->is_cancelled;
}

bool AnyFuture::has_failed() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->error != nullptr;
}

void AnyFuture::pass_failure_to(const AnyFuture& source) const {
  observe([source = std::weak_ptr(source.state_)](const AnyFuture& done) {
    if (auto state = source.lock(); state && done.has_failed())
      State::complete(AnyFuture(std::move(state)), {}, done.state_->error, done.is_cancelled());
  });
}

AnyFuture AnyFuture::chain(Continuation next, Runner runner) const {
  const AnyPromise promise;
  promise.future().report_if_unheard("a continuation");
  Scope scope = Scope::branch();
  ++scope.level;
  on_ready([=, next = std::move(next), runner = std::move(runner)](const AnyFuture& done) {
    const auto task = [=] {
      if (promise.future().is_cancelled()) return;
      const UseScope use(scope);
      Snapshots::catch_up();
      promise.follow([&] { return next(done); });
    };
    try {
      const UseRuntime use(scope.runtime);
      if (runner) {
        runner(task);
      } else if (const auto worker = runtime_if_any();
                 !worker || !worker->executor.run({scope.level, false}, task)) {
        task();  // RPC has ended, and its threads with it.
      }
    } catch (...) {
      promise.fail(std::current_exception());
    }
  });
  return promise.future();
}

struct AnyPromise::Keeper {
  Keeper() = default;
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;

  ~Keeper() {
    if (future.is_ready()) return;
    const Error error(excuse.empty() ? "the promise was dropped without an answer" : excuse);
    AnyFuture::State::complete(future, {}, std::make_exception_ptr(error));
  }

  std::string excuse;

  AnyFuture future{std::make_shared<AnyFuture::State>()};
};

AnyPromise::AnyPromise() : keeper_(std::make_shared<Keeper>()) {}

AnyPromise::AnyPromise(std::string excuse) : AnyPromise() { keeper_->excuse = std::move(excuse); }

AnyFuture AnyPromise::future() const { return keeper_->future; }

void AnyPromise::set(Box result) const {
  AnyFuture::State::complete(future(), std::move(result), nullptr);
}

void AnyPromise::fail(std::exception_ptr error) const {
  if (!error) throw Error("fail: the error is null");
  AnyFuture::State::complete(future(), {}, std::move(error));
}

void AnyPromise::follow(const std::function<AnyFuture()>& compute) const try {
  compute().on_ready([promise = *this](const AnyFuture& done) {
    AnyFuture::State::complete(promise.future(), done.state_->result, done.state_->error);
  });
} catch (...) {
  fail(std::current_exception());
}

AnyFuture settled(const std::vector<AnyFuture>& futures) {
  const AnyPromise promise;
  const auto left = std::make_shared<std::atomic<size_t>>(futures.size());
  if (futures.empty()) promise.set({});
  for (const AnyFuture& future : futures) {
    future.on_ready([promise, left](const AnyFuture&) {
      if (--*left == 0) promise.set({});
    });
  }
  return promise.future();
}

AnyFuture first_settled(const std::vector<AnyFuture>& futures) {
  if (futures.empty()) throw InputError("when_any: there are no futures");
  if (const auto first = std::ranges::find_if(futures, &AnyFuture::is_ready);
      first != futures.end())
    return ready<size_t>(first - futures.begin());
  const AnyPromise promise;
  for (size_t i = 0; i < futures.size(); ++i) {
    futures[i].observe_until(promise.future(), [promise, i](const AnyFuture&) {
      promise.set(Box::of([i] { return i; }));
    });
  }
  return promise.future();
}

Future<void> timer(Duration delay) {
  const auto worker = runtime();
  const AnyPromise promise("RPC has ended before the timer was due");
  const Timers::Key key = worker->timers.add(delay, [promise] { promise.set({}); });
  promise.future().observe([worker = std::weak_ptr(worker), key](const AnyFuture& done) {
    if (const auto kept = done.is_cancelled() ? worker.lock() : nullptr) kept->timers.remove(key);
  });
  return Future<void>(promise.future());
}

Time now() {
  const std::shared_ptr<Runtime>& worker = UseRuntime::current();
  return worker ? worker->platform->now() : std::chrono::steady_clock::now();
}

}  // namespace troupe::rpc
