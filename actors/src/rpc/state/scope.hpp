#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "rpc/protocol/platform.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/precision.hpp"
#include "troupe/tensor/random.hpp"
#include "troupe/tensor/snapshot_scope.hpp"

namespace troupe::rpc {

class ContextState;
class Runtime;

/// What a thread's calls and continuations inherit from it.
struct Scope {
  /// Null leaves the thread with the worker that it has; see `UseRuntime`.
  std::shared_ptr<Runtime> runtime;
  std::shared_ptr<ContextState> context;
  /// How many calls and continuations deep the thread is. Work waits only for deeper work, so
  /// limits that hold per level bound threads and memory without ever causing a deadlock.
  int64_t level = 0;
  bool records = true;
  Precision precision = Precision::fp32;
  /// Without a key, the work's random numbers depend on the order in which the worker's threads
  /// begin.
  std::optional<uint64_t> random_key;
  /// For `SnapshotScope`.
  std::shared_ptr<Snapshots> task;
  std::vector<uint64_t> ancestors;

  /// The calling thread's scope.
  static Scope current();
  /// The scope for work that the calling thread starts: `current()`, with a random key that is
  /// derived from the thread's own.
  static Scope branch();
  /// For a call that is made in this scope.
  CallerScope passed_on() const;
};

/// Makes the calling thread work for `runtime`, until the scope ends. Any other thread works for
/// the process's own worker. Null changes nothing.
class [[nodiscard]] UseRuntime {
 public:
  explicit UseRuntime(const std::shared_ptr<Runtime>& runtime);
  UseRuntime(const UseRuntime&) = delete;
  UseRuntime& operator=(const UseRuntime&) = delete;
  ~UseRuntime();

  /// The calling thread's, or null.
  static const std::shared_ptr<Runtime>& current();

 private:
  std::optional<std::shared_ptr<Runtime>> outer_;
};

/// Watches an actor's thread while it waits for a future, and may interrupt the wait.
class WaitObserver {
 public:
  virtual ~WaitObserver() = default;
  /// The wait ends when `interrupt` is answered, and throws if it has failed.
  virtual void begin_wait(const AnyPromise& interrupt) const = 0;
  virtual void end_wait() const = 0;
};

inline thread_local const WaitObserver* wait_observer = nullptr;

enum class MayBlock : bool { no, yes };

/// Whether the calling thread is running a call, a continuation or an actor.
bool is_serving();

/// False in an actor that shares its thread.
bool may_block();

/// Throws unless `may_block()`. The message suggests passing `instead` to the actor's `then`.
void expect_may_block(std::string_view operation, std::string_view instead);

/// Makes `context` the calling thread's current one, and returns the previous context.
std::shared_ptr<ContextState> exchange_context(std::shared_ptr<ContextState> context);

/// Runs a piece of work in `scope`, with random numbers of its own, on synchronous streams.
class [[nodiscard]] UseScope {
 public:
  explicit UseScope(const Scope& scope,
                    MayBlock blocking = may_block() ? MayBlock::yes : MayBlock::no);
  UseScope(const UseScope&) = delete;
  UseScope& operator=(const UseScope&) = delete;
  ~UseScope();

 private:
  UseRuntime runtime_;
  std::shared_ptr<ContextState> outer_context_;
  int64_t outer_level_;
  MayBlock outer_blocking_;
  GradMode grad_mode_;
  UsePrecision precision_;
  UseRandomKey random_key_;
  SnapshotScope snapshots_;
  UseStream stream_{default_stream()};
};

/// Sets the key from which each `UseScope` derives its own, if its scope has none.
void seed_scopes(uint64_t key);

}  // namespace troupe::rpc
