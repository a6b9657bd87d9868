#pragma once

// Troupe's own, and not part of the compatibility promise.
//
// The type-erased bases of `Future` and `Promise`.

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
  /// Arranges for a task to run.
  using Runner = std::function<void(std::function<void()>)>;

  static AnyFuture ready(Box result = {});

  bool is_ready() const;
  /// Whether it is ready within `limit`.
  bool wait_for(std::chrono::milliseconds limit) const;
  /// Blocks until the future is ready, and returns its result or throws its error.
  const Box& result() const;
  /// `result()` for a user's code. Afterwards the calling task sees the changes made by the work
  /// that it waited for; see `Snapshots::catch_up`.
  const Box& await() const;
  /// Null if there is a result. The future must be ready.
  std::exception_ptr error() const;

  /// Calls `callback` on the thread that completes the future, or at once if it is ready. The
  /// callback must neither block nor throw.
  void on_ready(std::function<void(const AnyFuture&)> callback) const;
  /// Like `on_ready`, for whoever produces the result, and wants to know of a cancellation.
  void observe(std::function<void(const AnyFuture&)> callback) const;
  /// The same, but `callback` may be dropped once `other` is ready.
  void observe_until(const AnyFuture& other, std::function<void(const AnyFuture&)> callback) const;
  /// Fails the future, unless it is ready. The promise's answer then has no effect.
  void abandon(std::exception_ptr error) const;
  void cancel() const;
  bool is_cancelled() const;
  /// Unlike `error`, this does not count as hearing of the failure.
  bool has_failed() const;
  /// If this future fails before `source` is ready, as when it is cancelled, `source` does too.
  void pass_failure_to(const AnyFuture& source) const;

  /// If the future fails, and is dropped without a call of `result`, `error` or `on_ready`,
  /// `handler` gets the error's text. The handler runs on any thread, and must neither block nor
  /// throw.
  void if_unheard(std::function<void(const std::string&)> handler) const;
  /// `if_unheard` with a handler that writes to standard error. `subject` must last, as a string
  /// literal does.
  void report_if_unheard(const char* subject) const;
  /// Once this future is ready, has `runner`, or else one of the worker's threads, run `next` in
  /// the autograd context that is current now. If the result is cancelled first, `next` is skipped.
  AnyFuture chain(Continuation next, Runner runner = nullptr) const;

 private:
  friend class AnyPromise;
  struct State;
  explicit AnyFuture(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// Completes an `AnyFuture`. The first answer counts. If the last copy of the promise is dropped
/// without an answer, the future fails.
class AnyPromise {
 public:
  AnyPromise();
  /// `excuse` is the error message for a promise that is dropped without an answer.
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

/// A future that is ready once all of `futures` are, whether or not they failed.
AnyFuture settled(const std::vector<AnyFuture>& futures);

/// A future of the index, as a `size_t`, of the first of `futures` that is ready.
AnyFuture first_settled(const std::vector<AnyFuture>& futures);

template <class T>
class Future;

/// The type of a function's answer: its return type `R`, or `T` if `R` is a `Future<T>`.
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
