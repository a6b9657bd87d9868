#pragma once

// Troupe's own, and not part of the compatibility promise.
// What `Future` and `Promise` are made of, without the result's type.

#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "troupe/actors/rpc/box.hpp"

namespace troupe::rpc {

/// A future of any type. Copies are the same future, and any thread may use them.
class AnyFuture {
 public:
  using Continuation = std::function<AnyFuture(const AnyFuture&)>;
  /// Arranges for a job to run.
  using Runner = std::function<void(std::function<void()>)>;

  static AnyFuture ready(Box result = {});

  bool is_ready() const;
  /// Whether it is ready within `limit`.
  bool wait_for(std::chrono::milliseconds limit) const;
  const Box& result() const;
  /// The same, for a user's code that waits for other work.
  const Box& await() const;
  /// Null if there is a result. It must be ready.
  std::exception_ptr error() const;

  /// Calls `callback` on the thread that completes the future, so it must neither block nor throw.
  void on_ready(std::function<void(const AnyFuture&)> callback) const;
  /// If it fails, and is dropped without a call of `result`, `error` or `on_ready`, `handler` gets
  /// the error's text. That runs on any thread, and must neither block nor throw.
  void if_unheard(std::function<void(const std::string&)> handler) const;
  /// With a handler that writes to standard error. `subject` must last, as a string literal does.
  void report_if_unheard(const char* subject) const;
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

/// Is ready once all of `futures` are, whether or not they failed.
AnyFuture settled(const std::vector<AnyFuture>& futures);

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

}  // namespace troupe::rpc
