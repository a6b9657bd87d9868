#pragma once

// Autograd across workers:
//
//     const rpc::ContextScope context;
//     const Tensor loss = sum(rpc::call<add>("worker1", x, y));
//     context.backward({loss});
//     context.gradient(x);
//
// In a context, each message with tensors that require a gradient records a `Send` node in the
// sender's graph and a `Recv` node in the receiver's. The context travels with calls, replies and
// continuations.

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "troupe/actors/boundary.hpp"
#include "troupe/actors/rpc/future.hpp"

namespace troupe::rpc {

class ContextState;

/// This worker's part of one distributed graph, and the gradients of its own leaves in that graph.
/// Copies are the same context, and any thread may use them. Once the context has ended, every
/// method but `id` throws an `Error`.
class Context {
 public:
  /// A new context, which ends on all workers when the last copy of this handle is dropped.
  static Context open();
  /// The calling thread's current context, or the context with that id. Both throw an `Error` if
  /// there is none, or if it has ended.
  static Context current();
  static Context find(uint64_t id);

  /// The same on all workers.
  uint64_t id() const;

  /// Computes the gradients of the sum of `roots`, each of one element, on every worker. They add
  /// to the gradients that the context has already, and no `grad()` changes. One pass at a time may
  /// run. Throws an `Error` if a root needs no gradient. If any worker fails, the others stop
  /// before their next operation, and this throws that failure.
  void backward(const Tensors& roots, bool retain_graph = false) const;
  Future<void> backward_async(const Tensors& roots, bool retain_graph = false) const;

  /// Undefined if no backward pass has reached `leaf`.
  Tensor gradient(const Tensor& leaf) const;
  /// For Troupe's own tests: this worker's `Send` nodes, from the oldest to the newest.
  std::vector<std::shared_ptr<const Send>> sends() const;

 protected:
  void end() const;

 private:
  friend class UseContext;
  explicit Context(std::shared_ptr<ContextState> state) : state_(std::move(state)) {}

  std::shared_ptr<ContextState> state_;
};

/// Makes a context the calling thread's current one, until the scope ends.
class [[nodiscard]] UseContext {
 public:
  explicit UseContext(const Context& context);
  UseContext(const UseContext&) = delete;
  UseContext& operator=(const UseContext&) = delete;
  ~UseContext();

 private:
  std::shared_ptr<ContextState> outer_;
};

/// A new context that is current within a scope, and ends with it.
class [[nodiscard]] ContextScope : public Context {
 public:
  ContextScope() : Context(open()), use_(*this) {}
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() { end(); }

 private:
  UseContext use_;
};

}  // namespace troupe::rpc
