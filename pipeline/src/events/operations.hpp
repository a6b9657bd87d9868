#pragma once

// What a pipe's methods ask of its stages. These are plain data, so the journal can keep them and a
// recovery can run them again.

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "protocol/job.hpp"
#include "protocol/state.hpp"

namespace troupe::pipeline {

using Microbatches = std::vector<Batch>;

/// The learning rates of `warmup_cosine`. A constant rate is its `floor`, with no steps.
struct RateCurve {
  double peak = 0, floor = 0;
  int64_t warmup = 0, steps = 0;

  double operator()(int64_t step) const;
  bool operator==(const RateCurve&) const = default;
};

/// The steps up to `last`, on the batches of the loader that `fit` was given.
struct FitSteps {
  int64_t last = 0;
  std::optional<RateCurve> rates;
};

/// One pass of a batch through the stages, whose flags `kind` holds. If `kind.ends_step`, the step
/// follows.
struct RunBatch {
  Pass kind;
  Batch input, target;
  std::optional<double> lr;
  uint64_t ticket = 0;          ///< Names a forward pass for `RunBackward` or `DropForward`.
  std::optional<FitSteps> fit;  ///< What the journal keeps in place of the batch.

  static RunBatch train_step(const Example& batch, std::optional<double> lr) {
    const Pass kind{.training = true, .with_loss = true, .for_backward = true, .ends_step = true};
    return {kind, batch.input, batch.target, lr};
  }
};

/// `Pipe::predict_cached`.
struct RunCached {
  Microbatches inputs;
  uint64_t session = 0;
};

struct RunBackward {
  uint64_t ticket = 0;
  std::vector<Tensors> gradients;  ///< By microbatch.
};

struct DropForward {
  uint64_t ticket = 0;
};

struct TakeStep {
  std::optional<double> lr;
};

/// Sets tensors on the stages, from the caller's weights.
struct LoadState {
  std::vector<StateItem> items;
  std::shared_ptr<const Weights> weights;
  int64_t kept_bytes = 0;  ///< The memory that `weights` holds on to.
  bool is_repeatable = true;
};

struct FetchTensor {
  int tensor = 0;  ///< Its position in the inventory.
};

struct AwaitStages {};

using Operation = std::variant<AwaitStages, RunBatch, RunCached, RunBackward, DropForward, TakeStep,
                               FitSteps, LoadState, FetchTensor>;

template <class... Kinds>
bool holds(const Operation& operation) {
  return (std::holds_alternative<Kinds>(operation) || ...);
}

/// What an operation changes.
enum class Effect : uint8_t { none, gradients, weights, step };
Effect effect_of(const Operation& operation);

/// What an operation gives: the fields that suit it, or an error.
struct Outcome {
  StepResult step;
  Microbatches outputs;             ///< With a loss, these are for `LossSum::add`.
  Tensors tensors;                  ///< The fetched tensor, or the gradients of the inputs.
  std::vector<MemoryStats> memory;  ///< By stage.
  uint64_t session = 0;             ///< Of `RunCached`; 0 if it has ended.
  std::exception_ptr error;
};

}  // namespace troupe::pipeline
