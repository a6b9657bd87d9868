#include "troupe/actors/rpc/context.hpp"

#include <algorithm>

#include "rpc/remote/backward.hpp"
#include "troupe/tensor/sweep.hpp"

namespace troupe::rpc {
namespace {

[[noreturn]] void throw_unknown_context(Id id) {
  throw Error("there is no autograd context {} on {}: it has ended, or never came here", id,
              self().name);
}

std::shared_ptr<ContextState> alive(std::shared_ptr<ContextState> state) {
  if (state->has_ended()) throw_unknown_context(state->id());
  return state;
}

void check_roots(const Tensors& roots) {
  if (roots.empty()) throw Error("backward: there are no roots");
  for (const Tensor& root : roots) {
    if (root.numel() != 1)
      throw ShapeError("backward: the root {} is not one element", root.shape());
    if (!root.requires_grad())
      throw Error("backward: a root depends on nothing that needs a gradient");
  }
}

}  // namespace

Context Context::open() {
  const auto worker = runtime();
  const auto state = worker->contexts.create();
  return Context({state.get(), [state, worker = std::weak_ptr(worker)](ContextState*) {
                    if (const auto running = worker.lock()) running->contexts.end(state->id());
                  }});
}

Context Context::current() {
  const auto state = Scope::current().context;
  if (!state) throw Error("there is no current autograd context; open an rpc::ContextScope");
  return Context(alive(state));
}

Context Context::find(uint64_t id) {
  const auto state = runtime()->contexts.find(id);
  if (!state) throw_unknown_context(id);
  return Context(state);
}

void Context::end() const {
  if (const auto worker = runtime_if_any(); worker && !state_->has_ended())
    worker->contexts.end(id());
}

uint64_t Context::id() const { return state_->id(); }

void Context::backward(const Tensors& roots, bool retain_graph) const {
  expect_may_block("backward", "backward_async's future");
  check_roots(roots);
  run_backward(*runtime(), alive(state_), roots, retain_graph);
}

Future<void> Context::backward_async(const Tensors& roots, bool retain_graph) const {
  for (const Tensor& root : roots) current_stream(root.device())->synchronize();
  return Future<void>(AnyFuture::ready()).then([=, context = *this] {
    context.backward(roots, retain_graph);
  });
}

Tensor Context::gradient(const Tensor& leaf) const {
  Tensor sum = alive(state_)->gradient(leaf);
  if (sum.defined()) autograd::note_context_gradient(leaf, autograd::ContextGradient::read);
  return sum;
}

std::vector<std::shared_ptr<const Send>> Context::sends() const {
  std::vector<std::shared_ptr<const Send>> sends;
  for (const Crossing& crossing : alive(state_)->crossings()) {
    if (const auto* send = std::get_if<std::shared_ptr<Send>>(&crossing.end))
      sends.push_back(*send);
  }
  std::ranges::reverse(sends);
  return sends;
}

// The thread, and the calls that it makes, get a pointer that does not keep the context from
// ending.
UseContext::UseContext(const Context& context)
    : outer_(exchange_context(alive(context.state_)->shared_from_this())) {}

UseContext::~UseContext() { exchange_context(std::move(outer_)); }

}  // namespace troupe::rpc
