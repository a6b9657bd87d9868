#include "rpc/state/scope.hpp"

#include "rpc/state/context_state.hpp"

namespace troupe::rpc {
namespace {

thread_local std::shared_ptr<ContextState> thread_context;
thread_local int64_t thread_level = 0;
thread_local std::shared_ptr<Runtime> thread_runtime;
thread_local MayBlock thread_blocking = MayBlock::yes;

std::atomic<uint64_t> next_scope_key = 0;

}  // namespace

Scope Scope::current() {
  Scope scope{thread_runtime, thread_context, thread_level, grad_enabled(), current_precision()};
  if (const SnapshotScope* snapshots = SnapshotScope::current()) {
    scope.task = snapshots->task();
    scope.ancestors = snapshots->ancestors();
  }
  return scope;
}

CallerScope Scope::passed_on() const {
  constexpr size_t most_kept = 64;  // Calls may lead to each other without end.
  std::vector<uint64_t> keys = ancestors;
  if (task) keys.push_back(task->key());
  if (keys.size() > most_kept) keys.erase(keys.begin());
  return {context ? context->id() : 0, level,          records, precision,
          random_key.value_or(0),      std::move(keys)};
}

UseRuntime::UseRuntime(const std::shared_ptr<Runtime>& runtime) {
  if (runtime && runtime != thread_runtime) outer_ = std::exchange(thread_runtime, runtime);
}

UseRuntime::~UseRuntime() {
  if (outer_) thread_runtime.swap(*outer_);
}

const std::shared_ptr<Runtime>& UseRuntime::current() { return thread_runtime; }

Scope Scope::branch() {
  Scope scope = current();
  scope.random_key = branch_key();
  return scope;
}

bool is_serving() { return thread_level > 0 || !may_block(); }

bool may_block() { return thread_blocking == MayBlock::yes; }

void expect_may_block(std::string_view operation, std::string_view instead) {
  if (may_block()) return;
  throw Error("{}: an actor's handler must not block; pass {} to the actor's then()", operation,
              instead);
}

std::shared_ptr<ContextState> exchange_context(std::shared_ptr<ContextState> context) {
  return std::exchange(thread_context, std::move(context));
}

UseScope::UseScope(const Scope& scope, MayBlock blocking)
    : runtime_(scope.runtime),
      outer_context_(exchange_context(scope.context)),
      outer_level_(std::exchange(thread_level, scope.level)),
      outer_blocking_(std::exchange(thread_blocking, blocking)),
      grad_mode_(scope.records),
      precision_(scope.precision),
      random_key_(scope.random_key ? *scope.random_key : random_key({next_scope_key++})),
      snapshots_(scope.task, scope.ancestors) {}

UseScope::~UseScope() {
  thread_context = std::move(outer_context_);
  thread_level = outer_level_;
  thread_blocking = outer_blocking_;
}

void seed_scopes(uint64_t key) { next_scope_key = key; }

}  // namespace troupe::rpc
