#pragma once

// The models that the pipeline's tests share, and the plain training that they are compared with.

#include <functional>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "troupe/pipeline/chain.hpp"
#include "troupe/pipeline/pipe.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {

/// The settings of the model "net". Layer i is called "li", and computes
/// dropout(tanh(linear(x))) plus the mean feature of each skip that it pops, which it then stashes.
struct Net {
  struct Unit {
    int64_t in = 0, out = 0;
    double dropout = 0;
    bool frozen = false;
    int follows = -1;  ///< The layer whose weight this one's is tied to.
    std::vector<std::string> stashes, pops;
    TROUPE_FIELDS(in, out, dropout, frozen, follows, stashes, pops)
  };

  std::vector<Unit> units;
  TROUPE_FIELDS(units)

  static Net mlp(const std::vector<int64_t>& widths, double dropout = 0);
};

Model make_net(const Net& net);

/// A layer that is just a function.
class Lambda final : public BatchLayer {
 public:
  explicit Lambda(std::function<Batch(const Batch&)> f) : f_(std::move(f)) {}
  Batch forward(const Batch& input) override { return f_(input); }

 private:
  std::function<Batch(const Batch&)> f_;
};

/// Registers a model that a test has made, so that an in-process cluster can run it.
ModelSpec registered(Model model);

Cluster threads_for(int stages);

/// With plain SGD, the weights after a step show its gradients.
PipeOptions plain_options(int microbatches = 4);
/// With AdamW, on the device under test.
PipeOptions device_options(int microbatches = 4);

/// From three features to three. With dropout, skips, a frozen layer, and a weight that the first
/// and the last layer share.
ModelSpec eventful_net();
/// A batch for it, which is the same for the same step.
Example example_for(int64_t step, int64_t rows = 9);
/// A caller's own loop over those.
void train_to(Pipe& pipe, int64_t steps);
/// What `train` makes of `eventful_net` in this process, without checkpoints.
Weights undisturbed_weights(PipeOptions options, const std::function<void(Pipe&)>& train,
                            int replicas = 1);

struct EventLog {
  std::function<void(const PipeEvent&)> listener();
  std::vector<int64_t> steps(PipeEvent::Kind kind) const;
  std::string text() const;

  std::vector<PipeEvent> events;
};

/// The same training as a `Pipe`'s, in one graph per microbatch, with no actors.
class PlainTrainer {
 public:
  PlainTrainer(const ModelSpec& model, PipeOptions options);
  StepResult train_step(const Batch& input, const Batch& target);

  Chain chain;

 private:
  PipeOptions options_;
  optim::Optimizer optimizer_;
  int64_t steps_ = 0;
};

Weights snapshot(const Weights& weights);
testing::AssertionResult same_weights(const Weights& actual, const Weights& expected);
testing::AssertionResult close_weights(const Weights& actual, const Weights& expected);

/// Trains both on each batch, and expects the same losses, norms and weights within rounding.
void expect_pipelined_equals_plain(Cluster& cluster, const ModelSpec& model,
                                   const PipeOptions& options, const std::vector<Example>& batches);

/// Calls `test` with `options` under each schedule and each recompute mode.
void each_schedule_and_mode(PipeOptions options,
                            const std::function<void(const PipeOptions&)>& test);

void register_custom_parts();
void register_moody_net();

}  // namespace troupe::test
