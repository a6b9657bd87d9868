#include "events/operations.hpp"

#include <cmath>
#include <numbers>

namespace troupe::pipeline {

double RateCurve::operator()(int64_t step) const {
  if (step <= warmup) return peak * static_cast<double>(step) / static_cast<double>(warmup);
  if (step >= steps) return floor;
  const double progress = static_cast<double>(step - warmup) / static_cast<double>(steps - warmup);
  return floor + (peak - floor) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

Effect effect_of(const Operation& operation) {
  if (const auto* run = std::get_if<RunBatch>(&operation)) {
    if (run->kind.ends_step) return Effect::step;
    return run->kind.training ? Effect::gradients : Effect::none;
  }
  if (holds<TakeStep, FitSteps>(operation)) return Effect::step;
  if (holds<RunBackward, DropForward>(operation)) return Effect::gradients;
  return holds<LoadState>(operation) ? Effect::weights : Effect::none;
}

}  // namespace troupe::pipeline
