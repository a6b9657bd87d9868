#include "troupe/actors/rpc/optimizer.hpp"

#include <algorithm>
#include <mutex>

#include "rpc/calls/functions.hpp"
#include "rpc/calls/runtime.hpp"
#include "troupe/tensor/sweep.hpp"

namespace troupe::rpc {
namespace {

bool has_seen_backward(ContextState& context) {
  const std::scoped_lock lock(context.pass_mutex);
  return context.pass.has_value();
}

/// One worker's share of an optimizer.
class Shard {
 public:
  Shard(const std::vector<Ref<Tensor>>& parameters, const OptimizerSpec& spec)
      : rule_(spec.make()), lr_(spec.lr), states_(parameters.size()) {
    for (const Ref<Tensor>& parameter : parameters) {
      const Tensor own = parameter.local()->leader();
      autograd::note_fetched_copy(own, false);
      if (std::ranges::none_of(parameters_, [&](const Tensor& x) { return x.is(own); })) {
        parameters_.push_back(own);
      }
    }
  }

  /// Called if a gradient has gone to a fetched copy. Throws if any parameter lacks a gradient.
  void expect_all_gradients() const {
    for (const Tensor& parameter : parameters_) {
      if (Context::current().gradient(parameter).defined()) continue;
      throw Error(
          "step: the parameter {} has no gradient, and one has gone to a tensor that was fetched "
          "before the context; fetch it within the context, or detach() it",
          parameter.shape());
    }
  }

  /// Returns whether a backward pass has come to this worker.
  bool step(std::optional<double> lr) {
    const std::scoped_lock lock(runtime()->stepping);  // Several optimizers may share a parameter.
    const Context context = Context::current();
    const NoGrad no_grad;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const Tensor gradient = context.gradient(parameters_[i]);
      if (!gradient.defined()) continue;
      autograd::note_context_gradient(parameters_[i], autograd::ContextGradient::none);
      ++states_[i].steps;
      rule_({parameters_[i], gradient, 1, lr.value_or(lr_), &states_[i]});
    }
    return has_seen_backward(*Scope::current().context);
  }

 private:
  Tensors parameters_;
  OptimizerSpec::Rule rule_;
  double lr_;
  std::vector<optim::State> states_;
};

/// Steps every shard, in the current context.
Future<void> step_all(const std::vector<Ref<>>& shards, std::optional<double> lr) {
  std::vector<Future<bool>> steps;
  steps.reserve(shards.size());
  for (const Ref<>& shard : shards) {
    steps.emplace_back(call_async(shard.owner(), "troupe.optimizer.step", {shard, lr}));
  }
  return Future<void>(settled({steps.begin(), steps.end()})).then([steps] {
    const std::vector<bool> seen = wait_all(steps);
    if (has_seen_backward(*Scope::current().context) || std::ranges::count(seen, true) > 0) return;
    throw Error("step: the context has had no backward pass; call its backward first");
  });
}

}  // namespace

Optimizer::Optimizer(const std::vector<Ref<Tensor>>& parameters, const OptimizerSpec& rule) {
  rule.make();  // An unregistered rule is reported here, and not by the first step.
  std::map<int, std::vector<Ref<Tensor>>> by_owner;
  for (const Ref<Tensor>& parameter : parameters)
    by_owner[parameter.owner().rank].push_back(parameter);
  for (const auto& [owner, own] : by_owner) {
    shards_.push_back(remote(owner, "troupe.optimizer", {own, rule}));
  }
}

Future<void> Optimizer::step_async(const Context& context, std::optional<double> lr) const {
  const UseContext use(context);
  const std::shared_ptr<ContextState> state = Scope::current().context;
  if (state->has_failed) {
    throw Error("step: a backward pass has failed in this context, so its gradients are partial");
  }
  if (!state->has_reached_copy) return step_all(shards_, lr);

  // All shards are checked first, so that none has stepped if one refuses.
  std::vector<Future<void>> checks;
  checks.reserve(shards_.size());
  for (const Ref<>& shard : shards_) {
    checks.emplace_back(call_async(shard.owner(), "troupe.optimizer.check", {shard}));
  }
  return when_all(checks).then([shards = shards_, lr] { return step_all(shards, lr); });
}

void add_optimizer_functions() {
  const auto make = [](const std::vector<Ref<Tensor>>& parameters, const OptimizerSpec& spec) {
    return Shard(parameters, spec);
  };
  add_built_in("optimizer", nullptr, detail::make_function(make));
  add_built_in("optimizer.check", nullptr, detail::make_function(&Shard::expect_all_gradients));
  add_built_in("optimizer.step", nullptr, detail::make_function(&Shard::step));
}

}  // namespace troupe::rpc
