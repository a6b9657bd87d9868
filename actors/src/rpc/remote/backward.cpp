// A backward pass over several workers.
//
// Each worker sweeps its own graph once, from the newest node to the oldest, as a local pass does.
// At the start it requests the gradients of all its Sends from its peers. It waits for each answer
// when the sweep reaches that Send. It answers the request for each Recv when the sweep has passed
// that Recv, with undefined gradients if none came.
//
// So an unused result holds nobody up, every node runs once, and gradients add in an order that
// does not depend on the network. Nor can it deadlock: a Send waits only for its Recv, which was
// recorded later, and a Recv only for nodes that were recorded later still.
//
// A worker that hears of a failure tells its peers, and stops before its next node.

#include "rpc/remote/backward.hpp"

#include "rpc/calls/calling.hpp"
#include "rpc/calls/functions.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/sweep.hpp"

namespace troupe::rpc {
namespace {

struct PassKey {
  Id context = 0;
  Id pass = 0;
  bool retain_graph = false;

  TROUPE_FIELDS(context, pass, retain_graph)
};

using Peers = std::vector<WorkerId>;

/// How one worker's share of a pass has ended.
struct PassOutcome {
  Peers peers;  ///< The workers that its graph is connected to.
  std::optional<Failure> failure;
  bool has_reached_copy = false;

  TROUPE_FIELDS(peers, failure, has_reached_copy)
};

void abort_with(const AnyPromise& abort, const Failure& failure) {
  abort.set(Box::of([&] { return failure; }));
}

void tell_of_abort(const PassKey& key, const Peers& peers, const AnyFuture& abort) {
  const auto worker = runtime_if_any();
  if (!worker || abort.error()) return;  // The pass has ended without an abort.
  for (const WorkerId peer : peers) {
    request(*worker, peer, {"troupe.abort_backward", {key, abort.result().value()}},
            {.is_internal = true});
  }
}

/// This worker's share of one pass.
class LocalPass {
 public:
  /// Null if that pass has begun here already.
  static std::shared_ptr<LocalPass> begin(const std::shared_ptr<ContextState>& context,
                                          const PassKey& key) {
    const std::scoped_lock lock(context->pass_mutex);
    if (context->pass && context->pass->id == key.pass) return nullptr;
    if (context->pass && !context->pass->done.future().is_ready()) {
      throw Error("backward: another pass is still running in context {}", key.context);
    }
    const auto local = std::make_shared<LocalPass>(context, key);
    context->pass = local->state_;
    return local;
  }

  LocalPass(std::shared_ptr<ContextState> context, const PassKey& key)
      : context_(std::move(context)),
        key_(key),
        crossings_(context_->crossings()),
        state_{key.pass} {
    for (const Crossing& crossing : crossings_) {
      if (std::holds_alternative<std::shared_ptr<Recv>>(crossing.end))
        state_.gradients[crossing.send];
    }
    state_.abort.future().on_ready(std::bind_front(tell_of_abort, key, peers()));
  }

  /// Aborts the pass if `answer` fails, as it does when a peer is lost.
  AnyFuture watch(const Runtime& runtime, AnyFuture answer) const {
    answer.on_ready([abort = state_.abort, name = runtime.self().name](const AnyFuture& done) {
      if (done.error()) abort_with(abort, Failure::of(done.error(), name, "backward"));
    });
    return answer;
  }

  Peers peers() const {
    std::set<WorkerId> others;
    for (const Crossing& crossing : crossings_) others.insert(crossing.peer);
    return {others.begin(), others.end()};
  }

  /// Returns the pass's error, or null. The error has been passed on to all who wait for this
  /// worker.
  std::exception_ptr run(Runtime& runtime, const Tensors& roots) {
    std::exception_ptr error;
    std::optional<Failure> failure;
    ContextState::set_sweeping(key_.context);
    try {
      ask_for_gradients(runtime);
      sweep(roots);
    } catch (...) {
      error = std::current_exception();
      failure = Failure::of(error, runtime.self().name, "backward");
      context_->has_failed = true;
      abort_with(state_.abort, *failure);
      for (const auto& [send, promise] : std::exchange(state_.gradients, {})) promise.fail(error);
      for (const Crossing& crossing : crossings_) {
        if (const auto* recv = std::get_if<std::shared_ptr<Recv>>(&crossing.end))
          (*recv)->take_gradients();
      }
    }
    ContextState::set_sweeping(0);
    // No request of this pass may be left to arrive during the next pass.
    for (const auto& [send, answer] : asked_) settled({answer}).result();
    state_.done.set(
        Box::of([&] { return PassOutcome{peers(), failure, context_->has_reached_copy}; }));
    return error;
  }

 private:
  void ask_for_gradients(Runtime& runtime) {
    for (const Crossing& crossing : crossings_) {
      if (!std::holds_alternative<std::shared_ptr<Send>>(crossing.end)) continue;
      asked_.emplace(
          crossing.send,
          watch(runtime, request(runtime, crossing.peer, {"troupe.backward", {key_, crossing.send}},
                                 {.is_internal = true, .timeout = runtime.options.timeout})));
    }
  }

  void sweep(const Tensors& roots) {
    autograd::Sweep sweep(
        {key_.retain_graph, [this](const Tensor& leaf, const autograd::Gradient& gradient) {
           context_->accumulate(leaf, gradient);
         }});
    sweep.check_with([abort = state_.abort.future()] {
      if (abort.is_ready()) std::rethrow_exception(Future<Failure>(abort).wait().to_exception());
    });
    for (const Tensor& root : roots) sweep.feed({autograd::gradient_edge(root)}, {ones_like(root)});
    for (const Crossing& crossing : crossings_) {
      sweep.run_down_to(crossing.sequence());
      if (const auto* send = std::get_if<std::shared_ptr<Send>>(&crossing.end)) {
        const Tensors gradients = asked_.at(crossing.send).wait();
        asked_.erase(crossing.send);
        if (!gradients.empty()) sweep.feed((*send)->node().next_edges(), gradients);
      } else {
        Tensors gradients = std::get<std::shared_ptr<Recv>>(crossing.end)->take_gradients();
        for (Tensor& x : gradients) x = x.defined() ? x.to_host(x.dtype()) : x;
        state_.gradients.extract(crossing.send).mapped().set(Box::of([&] { return gradients; }));
      }
    }
    sweep.finish();
  }

  std::shared_ptr<ContextState> context_;
  PassKey key_;
  std::vector<Crossing> crossings_;
  PassState state_;
  std::map<Id, Future<Tensors>> asked_;
};

/// Starts this worker's share of the pass, if it has not begun: any request about a pass does so.
/// Returns null if this worker has no part in the context.
std::shared_ptr<ContextState> take_part(const PassKey& key) {
  const auto worker = runtime();
  const auto context = worker->contexts.find(key.context);
  if (const auto local = context ? LocalPass::begin(context, key) : nullptr) {
    worker->executor.run(Executor::at_once, [local, worker] {
      const UseScope use({worker}, MayBlock::yes);
      local->run(*worker, {});
    });
  }
  return context;
}

/// Empty if the message that `send` stands for was never taken in.
Future<Tensors> gradients_for(const PassKey& key, Id send) {
  if (const auto context = take_part(key)) {
    const std::scoped_lock lock(context->pass_mutex);
    if (const auto entry = context->pass->gradients.extract(send)) {
      return Future<Tensors>(entry.mapped().future());
    }
  }
  return ready(Tensors());
}

Future<PassOutcome> outcome_for(const PassKey& key) {
  const auto context = take_part(key);
  if (!context) return ready(PassOutcome());
  const std::scoped_lock lock(context->pass_mutex);
  return Future<PassOutcome>(context->pass->done.future());
}

/// A worker on which the pass has not begun hears of the failure when it asks for a gradient.
void abort_pass(const PassKey& key, const Failure& failure) {
  const auto context = runtime()->contexts.find(key.context);
  if (!context) return;
  const std::scoped_lock lock(context->pass_mutex);
  if (context->pass && context->pass->id == key.pass) abort_with(context->pass->abort, failure);
}

}  // namespace

void run_backward(Runtime& runtime, const std::shared_ptr<ContextState>& context,
                  const Tensors& roots, bool retain_graph) {
  const PassKey key{context->id(), runtime.mail.new_id(), retain_graph};
  const auto local = LocalPass::begin(context, key);

  std::set<WorkerId> reached{runtime.mail.self()};
  std::deque<Future<PassOutcome>> outcomes;
  const auto reach = [&](const Peers& others) {
    for (const WorkerId peer : others) {
      if (!reached.insert(peer).second) continue;
      outcomes.emplace_back(local->watch(
          runtime, request(runtime, peer, {"troupe.end_backward", {key}},
                           {.is_internal = true, .timeout = runtime.options.timeout})));
    }
  };
  reach(local->peers());
  std::exception_ptr error = local->run(runtime, roots);
  for (; !outcomes.empty(); outcomes.pop_front()) {
    try {
      const auto [others, failure, has_reached_copy] = outcomes.front().wait();
      if (has_reached_copy) context->has_reached_copy = true;
      reach(others);
      if (failure) std::rethrow_exception(failure->to_exception());
    } catch (...) {
      context->has_failed = true;
      if (!error) error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

void add_backward_functions() {
  add_agent_function("backward", gradients_for);
  add_agent_function("abort_backward", abort_pass);
  add_agent_function("end_backward", outcome_for);
}

}  // namespace troupe::rpc
