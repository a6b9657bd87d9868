#include <atomic>
#include <csignal>

#include "harness/harness.hpp"
#include "models.hpp"
#include "protocol/messages.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

const ModelSpec four_layers{"net", Net::mlp({3, 3, 3, 3, 3})};

/// `four_layers` with one more in the middle.
ModelSpec with_layer(const std::string& name, const std::function<Batch(const Batch&)>& f) {
  Model model = four_layers.make();
  model.layers.insert(model.layers.begin() + 2, Model().add<Lambda>(name, f));
  return registered(model);
}

TEST(PipeFailure, ThrowingLayerFailsTheStepByNameAndTheNextStepWorks) {
  std::atomic<int> forward_fuse = 0;
  std::atomic<int> backward_fuse = 0;
  const ModelSpec model = with_layer("fragile", [&](const Batch& x) {
    if (--forward_fuse == 0) throw std::runtime_error("snapped");
    return autograd::record("fragile", {x.tensor()}, x.tensor(),
                            [&](const Tensor& grad, autograd::Needs) {
                              if (--backward_fuse == 0) throw std::runtime_error("frayed");
                              return autograd::Gradients{grad};
                            });
  });
  Cluster cluster = threads_for(2);
  const Tensor x = randn({8, 3});
  for (const auto& [name, scheduler] : schedules::all()) {
    PipeOptions options = plain_options();
    options.schedule = scheduler;
    Pipe undisturbed(cluster, model, options);
    Pipe pipe(cluster, model, options);
    forward_fuse = 3;
    EXPECT_ERROR(pipe.train_step(x, x), StageError,
                 "on this process: forward of microbatch 2 on partition");
    backward_fuse = 4;
    EXPECT_ERROR(pipe.train_step(x, x), StageError, "layer 'fragile': frayed");
    forward_fuse = 1;
    EXPECT_ERROR(pipe.predict(x), StageError, "layer 'fragile': snapped");
    EXPECT_TRUE(same_weights(pipe.weights(), undisturbed.weights()));

    EXPECT_EQ(pipe.train_step(x, x).loss, undisturbed.train_step(x, x).loss);
    EXPECT_TRUE(same_weights(pipe.weights(), undisturbed.weights())) << name;
  }
}

TEST(PipeFailure, APartitionActorThatCrashesEndsItsStageAndTheDriverHearsWhy) {
  Cluster cluster = threads_for(2);
  Pipe pipe(cluster, four_layers, {.loss = "mse", .schedule = schedules::one_f_one_b});
  Exchange& exchange = cluster.node().exchange();
  for (const auto& [name, actor] : exchange.enrolled()) {
    if (!name.ends_with("/stage/1/partition/1")) continue;
    exchange.send({exchange.id(), name}, pipeline::Reset{0});
    exchange.send({exchange.id(), name}, pipeline::Activations{.wire = 99});
  }
  EXPECT_ERROR(pipe.predict(ones({4, 3})), StageError, "stage 1, on this process: map::at");
}

TEST(PipeFailure, ErrorInAnotherProcessNamesItsStage) {
  Cluster cluster({.stages = 2});
  Pipe pipe(cluster, four_layers, {.loss = "mse", .schedule = schedules::one_f_one_b});
  const Tensor x = randn({4, 3});
  EXPECT_ERROR(pipe.train_step(x, randn({4, 2})), StageError,
               "stage 1, on " + cluster.workers()[1].name +
                   ": forward of microbatch 0 on partition 1: the loss");
  EXPECT_TRUE(pipe.train_step(x, x).applied);
}

TEST(PipeFailure, ChangingAnInputInPlaceIsAnError) {
  const ModelSpec model =
      with_layer("careless", [](const Batch& x) { return x.tensor().detach() += 1, x; });
  Cluster cluster = threads_for(2);
  Pipe pipe(cluster, model, {.loss = "mse", .recompute = Recompute::always});
  EXPECT_ERROR(pipe.train_step(ones({2, 3}), ones({2, 3})), StageError,
               "'careless': it changed its input");
}

TEST(PipeFailure, StepThatIsNotFiniteIsReportedAndNotApplied) {
  Cluster cluster({.stages = 2});
  Pipe pipe(cluster, four_layers, plain_options());
  const Weights before = snapshot(pipe.weights());
  const Tensor x = randn({4, 3});
  const StepResult infinite = pipe.train_step(x, full({4, 3}, INFINITY));
  EXPECT_TRUE(std::isinf(infinite.loss) && !infinite.applied);
  const StepResult undefined = pipe.train_step(full({4, 3}, NAN), x);
  EXPECT_TRUE(std::isnan(undefined.loss) && std::isnan(undefined.grad_norm) && !undefined.applied);
  sum(sqrt(0 * pipe.forward(x).tensor())).backward();
  EXPECT_FALSE(pipe.step().applied) << "a finite loss with an infinite slope";
  EXPECT_TRUE(same_weights(pipe.weights(), before));
  EXPECT_TRUE(pipe.train_step(x, x).applied);
}

TEST(PipeFailure, ImpossibleSettingsAreRefusedWhenItIsBuilt) {
  Cluster cluster = threads_for(3);
  const auto build = [&](const PipeOptions& options) {
    const Pipe pipe(cluster, four_layers, options);
  };
  EXPECT_ERROR(Pipe(cluster, {"net", Net{}}), InputError, "no layers");
  EXPECT_ERROR(Pipe(cluster, {"net", Net::mlp({1, 1, 1})}), InputError,
               "2 layers cannot fill 3 stages; use at most 2");
  EXPECT_ERROR(Pipe(cluster, "absent"), InputError, "no model is registered as 'absent'");
  EXPECT_ERROR(Pipe(cluster, "net"), TypeError, "settings of another type");
  EXPECT_ERROR(build({.microbatches = 0}), InputError, "0 microbatches");
  EXPECT_ERROR(build({.loss = "absent"}), InputError, "no loss is registered");
  EXPECT_ERROR(build({.frozen = {"l9.*"}}), InputError, "matches 'l9.*'");
  EXPECT_ERROR(build({.balance = {1, 1, 1}}), InputError, "add up to the 4 layers");
  EXPECT_ERROR(build({.balance = {2, 2}}), InputError, "has 2 entries");
  EXPECT_ERROR(build({.schedule = schedules::zb_v}), InputError,
               "cannot fill 6 partitions, which zb-v puts on 3 stages; use fewer");
  EXPECT_ERROR(build({.schedule = [](int p, int m) { return schedules::gpipe(p, m - 1); }}),
               InputError, "lacks");

  Net tied = Net::mlp({1, 2, 3, 4});
  tied.units[2].follows = 0;
  EXPECT_ERROR(Pipe(cluster, {"net", tied}), InputError, "cannot be tied");
}

TEST(PipeFailure, WithoutRecoveryADeadStageFailsTheStepWithoutHanging) {
  const Process first("/proc/self/exe", {"node"});
  const Process second("/proc/self/exe", {"node"});
  const Tensor x = randn({4, 3});
  {
    Cluster cluster({.nodes = {first.address(), second.address()},
                     .node = {.patience = std::chrono::hours(1)}});
    Pipe pipe(cluster, four_layers, {.loss = "mse", .recovery = {.attempts = 0}});
    pipe.train_step(x, x);
    Cluster rival({.nodes = {first.address()}});
    EXPECT_ERROR(Pipe(rival, four_layers), StageError, "busy with another driver's job");

    second.signal(SIGKILL);
    const std::string lost = fmt::format("stage 1, on node {}, is lost", second.address());
    EXPECT_ERROR(pipe.train_step(x, x), NodeError, lost);
    EXPECT_ERROR(pipe.predict(x), NodeError, lost);
  }
  Cluster next({.nodes = {first.address()}});
  EXPECT_TRUE(Pipe(next, four_layers, plain_options()).train_step(x, x).applied)
      << "the survivor serves on";
}

}  // namespace
}  // namespace troupe::test
