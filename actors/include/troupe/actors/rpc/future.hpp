#pragma once

#include <chrono>
#include <exception>
#include <memory>
#include <type_traits>
#include <vector>

#include "troupe/actors/rpc/any_future.hpp"

namespace troupe::rpc {

using Duration = std::chrono::milliseconds;

/// A result that is on its way. Copies are the same future, and any thread may use them. If the
/// future fails and nobody ever asks for its result, the error goes to standard error.
template <class T>
class Future : public AnyFuture {
 public:
  /// An empty future, which has failed already; assign another future to it.
  Future() : AnyFuture(AnyPromise("the future is empty").future()) {}
  explicit Future(AnyFuture future) : AnyFuture(std::move(future)) {}

  using AnyFuture::is_ready;
  /// Whether it is ready within a `Duration`.
  using AnyFuture::wait_for;
  /// What it has failed with; null if it has a result, or is not ready.
  using AnyFuture::error;
  /// Makes the future fail with a `CancelledError`, unless it is ready. A timer, a continuation or
  /// a message to an actor is then skipped if it has not begun. A remote function runs on.
  using AnyFuture::cancel;
  using AnyFuture::is_cancelled;

  /// Blocks until the future is ready, and returns the result or throws the error. It may be called
  /// any number of times. In an actor that shares its thread, this and `wait_for` throw an `Error`
  /// rather than block.
  T wait() const {
    [[maybe_unused]] const Box& box = await();
    if constexpr (!std::is_void_v<T>) return *box.to<T>();
  }

  /// The future of what `next` returns, which may be a future itself. `next` runs on one of the
  /// worker's threads, in the autograd context that is current now. It takes the result, and is
  /// skipped on an error; or it takes this future, and is called either way.
  template <class Next>
  auto then(Next next, const Runner& runner = nullptr) const {
    const auto apply = [next = std::make_shared<Next>(std::move(next))](const Future& done) {
      if constexpr (std::is_void_v<T> && std::is_invocable_v<Next&>) {
        done.wait();
        return (*next)();
      } else if constexpr (std::is_invocable_v<Next&, T>) {
        return (*next)(done.wait());
      } else {
        return (*next)(done);
      }
    };
    const auto continuation = [apply](const AnyFuture& done) {
      return outcome_of([&] { return apply(Future(done)); });
    };
    return Future<EventualOf<decltype(apply(*this))>>(chain(continuation, runner));
  }
};

/// A future whose result is there already.
template <class T>
Future<T> ready(T result) {
  return Future<T>(AnyFuture::ready(Box::of([&] { return std::move(result); })));
}

/// Lets a function answer later: it returns `future()`, and whoever has the result calls `set`.
/// Copies are the same promise, and any thread may use them. The first answer counts, and if the
/// last copy is dropped before there is one, the future fails.
template <class T>
class Promise {
 public:
  Future<T> future() const { return Future<T>(promise_.future()); }

  void set() const
    requires std::is_void_v<T>
  {
    promise_.set({});
  }
  template <std::convertible_to<T> U = T>
  void set(const U& result) const {
    promise_.set(Box::of([&]() -> T { return result; }));
  }
  void fail(std::exception_ptr error) const { promise_.fail(std::move(error)); }

 private:
  AnyPromise promise_;
};

/// The results in order. All are waited for, even if one fails; the first error is then thrown.
template <class T>
auto wait_all(const std::vector<Future<T>>& futures) {
  settled({futures.begin(), futures.end()}).result();
  if constexpr (std::is_void_v<T>) {
    for (const Future<T>& future : futures) future.wait();
  } else {
    std::vector<T> results;
    results.reserve(futures.size());
    for (const Future<T>& future : futures) results.push_back(future.wait());
    return results;
  }
}

/// `wait_all` without blocking.
template <class T>
auto when_all(const std::vector<Future<T>>& futures) {
  return Future<void>(settled({futures.begin(), futures.end()})).then([futures] {
    return wait_all(futures);
  });
}

/// The index of the first future that is ready, with a result or with an error. The others go on
/// unless they are cancelled. Throws an `InputError` if there are none.
template <class T>
Future<size_t> when_any(const std::vector<Future<T>>& futures) {
  return Future<size_t>(first_settled({futures.begin(), futures.end()}));
}

/// The same for futures of different types: `when_any(answer, timer(5s))`.
template <class... Ts>
Future<size_t> when_any(const Future<Ts>&... futures) {
  return Future<size_t>(first_settled({futures...}));
}

/// A future that is ready after `delay`. `join` does not wait for it.
Future<void> timer(Duration delay);

/// The clock of timers and time-outs: the steady clock, or a simulation's virtual time.
std::chrono::steady_clock::time_point now();

}  // namespace troupe::rpc
