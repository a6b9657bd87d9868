#include "troupe/actors/rpc/optimizer.hpp"

#include <mutex>

#include "functions.hpp"
#include "runtime.hpp"

namespace troupe::rpc {
namespace {

/// One worker's share of an optimizer.
class Shard {
 public:
  Shard(const std::vector<Ref<Tensor>>& parameters, const OptimizerSpec& spec)
      : rule_(spec.make()), lr_(spec.lr), states_(parameters.size()) {
    for (const Ref<Tensor>& parameter : parameters) parameters_.push_back(*parameter.local());
  }

  void step(std::optional<double> lr) {
    static std::mutex mutex;  // Several optimizers may share a parameter.
    const std::scoped_lock lock(mutex);
    const Context context = Context::current();
    const NoGrad no_grad;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const Tensor gradient = context.gradient(parameters_[i]);
      if (!gradient.defined()) continue;
      ++states_[i].steps;
      rule_({parameters_[i], gradient, 1, lr.value_or(lr_), &states_[i]});
    }
  }

 private:
  Tensors parameters_;
  OptimizerSpec::Rule rule_;
  double lr_;
  std::vector<optim::State> states_;
};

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
  std::vector<Future<void>> steps;
  steps.reserve(shards_.size());
  for (const Ref<>& shard : shards_) {
    steps.emplace_back(call_async(shard.owner(), "troupe.optimizer.step", {shard, lr}));
  }
  return when_all(steps);
}

void add_optimizer_functions() {
  const auto make = [](const std::vector<Ref<Tensor>>& parameters, const OptimizerSpec& spec) {
    return Shard(parameters, spec);
  };
  add_built_in("optimizer", nullptr, detail::make_function(make));
  add_built_in("optimizer.step", nullptr, detail::make_function(&Shard::step));
}

}  // namespace troupe::rpc
