#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "troupe/actors/rpc/box.hpp"

namespace troupe::rpc {

using Duration = std::chrono::milliseconds;

/// A future of any type. Copies are the same future, and any thread may use them.
class AnyFuture {
 public:
  using Continuation = std::function<AnyFuture(const AnyFuture&)>;
  /// Arranges for a job to run.
  using Runner = std::function<void(std::function<void()>)>;

  static AnyFuture ready(Box result = {});

  bool is_ready() const;
  /// Whether it is ready within `limit`.
  bool wait_for(Duration limit) const;
  const Box& result() const;
  /// Null if there is a result. It must be ready.
  std::exception_ptr error() const;

  /// Calls `callback` on the thread that completes the future, so it must neither block nor throw.
  void on_ready(std::function<void(const AnyFuture&)> callback) const;
  /// Has `runner`, or else one of the worker's threads, run `next` in the caller's present context.
  AnyFuture chain(Continuation next, Runner runner = nullptr) const;

 private:
  friend class AnyPromise;
  struct State;
  explicit AnyFuture(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// The first answer counts. If the last copy is dropped before there is one, the future fails.
class AnyPromise {
 public:
  AnyPromise();
  /// With the message of that failure.
  explicit AnyPromise(std::string excuse);

  AnyFuture future() const;
  void set(Box result) const;
  void fail(std::exception_ptr error) const;
  /// Answers as the future that `compute` returns does, or with what `compute` throws.
  void follow(const std::function<AnyFuture()>& compute) const;

 private:
  struct Keeper;
  std::shared_ptr<Keeper> keeper_;
};

template <class T>
class Future;

/// What a function that returns an `R` answers with in the end.
template <class R>
struct Eventual : std::type_identity<R> {};
template <class T>
struct Eventual<Future<T>> : std::type_identity<T> {};
template <class R>
using EventualOf = typename Eventual<std::remove_cvref_t<R>>::type;

/// The future of what `function` returns: nothing, a result, or a future of one.
template <class F>
AnyFuture outcome_of(const F& function) {
  using R = std::remove_cvref_t<decltype(function())>;
  if constexpr (std::is_void_v<R>) {
    function();
    return AnyFuture::ready();
  } else if constexpr (std::is_base_of_v<AnyFuture, R>) {
    return function();
  } else {
    return AnyFuture::ready(Box::of(function));
  }
}

/// A result that is on its way. Copies are the same future, and any thread may use them.
template <class T>
class Future : public AnyFuture {
 public:
  /// One that has failed, until another is assigned to it.
  Future() : AnyFuture(AnyPromise("the future is empty").future()) {}
  explicit Future(AnyFuture future) : AnyFuture(std::move(future)) {}

  /// Blocks until the result is there, and gives it or throws the error; any number of times.
  T wait() const {
    [[maybe_unused]] const Box& box = result();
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

/// Is ready once all of `futures` are, whether or not they failed.
AnyFuture settled(const std::vector<AnyFuture>& futures);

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

}  // namespace troupe::rpc
