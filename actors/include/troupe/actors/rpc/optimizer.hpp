#pragma once

#include <optional>
#include <vector>

#include "troupe/actors/optimizer_spec.hpp"
#include "troupe/actors/rpc/context.hpp"
#include "troupe/actors/rpc/ref.hpp"

namespace troupe::rpc {

/// Trains parameters that any workers own. Each owner keeps its own parameters' state, and updates
/// them from its own gradients in a context, so no tensor travels. Any thread may use it.
class Optimizer {
 public:
  /// Throws an `InputError` for a rule that is not registered.
  Optimizer(const std::vector<Ref<Tensor>>& parameters, const OptimizerSpec& rule);

  /// Updates each parameter that has a gradient in `context`. Steps on one worker never overlap.
  /// They change the parameters in place, so another context's backward pass over their earlier
  /// values throws. This throws, and changes nothing, if the context's backward pass is missing or
  /// has failed, or if a gradient seems to have gone to a copy that was fetched before the context
  /// was opened.
  void step(const Context& context, std::optional<double> lr = {}) const {
    step_async(context, lr).wait();
  }
  Future<void> step_async(const Context& context, std::optional<double> lr = {}) const;

 private:
  std::vector<Ref<>> shards_;
};

}  // namespace troupe::rpc
