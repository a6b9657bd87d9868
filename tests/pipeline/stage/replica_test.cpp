#include <atomic>

#include "harness/harness.hpp"
#include "models.hpp"
#include "protocol/messages.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

Cluster replicas_of(int replicas, int stages) {
  return Cluster({.stages = stages, .in_process = true, .replicas = replicas});
}

/// A prediction for one row, as each of two replicas makes it.
void expect_replicas_agree(Pipe& pipe) {
  const Tensor twice = pipe.predict(ones({2, 3})).tensor();
  EXPECT_TRUE(same_bits(twice[0], twice[1]));
}

TEST(DeviceReplicas, TwoOfTwoStagesMatchOnePipelineAndStayIdentical) {
  Cluster one = threads_for(2);
  Cluster two({.stages = 2, .replicas = 2});
  Pipe single(one, eventful_net(), device_options());
  Pipe doubled(two, eventful_net(), device_options());
  for (int step = 0; step < 6; ++step) {
    const auto [input, target] = example_for(step, step == 3 ? 1 : 9);  // One row leaves one idle.
    const StepResult expected = single.train_step(input, target);
    const StepResult actual = doubled.train_step(input, target);
    EXPECT_NEAR(actual.loss, expected.loss, 1e-5);
    EXPECT_NEAR(actual.grad_norm, expected.grad_norm, 1e-5);
    expect_replicas_agree(doubled);
  }
  EXPECT_TRUE(close_weights(doubled.weights(), single.weights()));
}

TEST(DeviceReplicas, NoSplitOrScheduleChangesABit) {
  const auto train = [](Pipe& pipe) { train_to(pipe, 2); };
  const PipeOptions options = device_options(7);
  const int replicas = options.devices.is_cuda() ? 2 : 3;
  const Weights expected = undisturbed_weights(options, train, replicas);
  Cluster cluster = replicas_of(replicas, 2);
  each_schedule_and_mode(options, [&](const PipeOptions& variant) {
    Pipe pipe(cluster, eventful_net(), variant);
    train(pipe);
    EXPECT_TRUE(same_weights(pipe.weights(), expected));
  });
}

TEST(Replicas, AccumulatingAndACallersOwnLossMatchOnePipeline) {
  Tensors input_gradients;
  const auto train = [&](Pipe& pipe) {
    for (const int part : {0, 1})
      pipe.accumulate(example_for(part).input, example_for(part).target);
    pipe.step();
    const Tensor x = example_for(2).input.tensor().requires_grad_();
    mean(square(pipe.forward(x).tensor())).backward();
    pipe.step();
    input_gradients.push_back(x.grad());
  };
  const Weights expected = undisturbed_weights(plain_options(), train);
  EXPECT_TRUE(close_weights(undisturbed_weights(plain_options(), train, 3), expected));
  EXPECT_TRUE(close(input_gradients[1], input_gradients[0]));
}

struct Normalizing final : nn::Layer {
  nn::BatchNorm& norm = add_module<nn::BatchNorm>("norm", 3);
  Tensor unused = add_parameter("unused", {2}, nn::init::constant(1));
  Tensor forward(const Tensor& x) override { return norm(x); }
};

TEST(DeviceReplicas, RunningStatisticsAndUnusedParametersAreThoseOfOnePipeline) {
  Model model = make_net(Net::mlp({3, 3, 3}));
  model.layers.insert(model.layers.begin(), Model().add<Normalizing>("first"));
  const ModelSpec spec = registered(model);
  Cluster one = threads_for(1);
  Cluster two = replicas_of(2, 2);
  Pipe single(one, spec, device_options());
  Pipe doubled(two, spec, device_options());
  train_to(single, 3);
  train_to(doubled, 3);
  for (const char* name : {"first.norm.running_mean", "first.norm.running_var", "first.unused"}) {
    EXPECT_TRUE(same_bits(doubled.weights().at(name).read(), single.weights().at(name).read()));
  }
  expect_replicas_agree(doubled);
}

/// A net whose first layer calls `act` in each of its backward passes.
ModelSpec with_last_word(const std::function<void()>& act) {
  Model model = make_net(Net::mlp({3, 3, 3, 3}));
  const auto pass = [act](const Batch& x) {
    return autograd::record("last word", {x.tensor()}, x.tensor(),
                            [act](const Tensor& grad, autograd::Needs) {
                              act();
                              return autograd::Gradients{grad};
                            });
  };
  model.layers.insert(model.layers.begin() + 1, Model().add<Lambda>("last word", pass));
  return registered(model);
}

TEST(Replicas, LaterLayersAreSummedWhileBackwardGoesOn) {
  Cluster cluster = replicas_of(2, 1);
  std::atomic<int> shares = 0;
  cluster.node().exchange().intercept([&](std::string_view type, const auto& deliver) {
    if (type == "ring.share") ++shares;
    deliver();
  });
  PipeOptions options = plain_options(2);
  options.schedule = schedules::one_f_one_b;
  // Two layers, of two hops each, in both replicas.
  std::atomic<int> waits = 0;
  const auto await_sums = [&] {
    EXPECT_TRUE(eventually([&] { return shares >= 8; }));
    ++waits;
  };
  Pipe pipe(cluster, with_last_word(await_sums), options);
  train_to(pipe, 1);
  EXPECT_EQ(waits, 2) << "once in each replica";
  cluster.node().exchange().intercept(nullptr);
}

TEST(DeviceReplicas, AFailureInOneIsAFailureOfTheStep) {
  std::atomic<int> fuse = 0;
  const ModelSpec model = with_last_word([&] {
    if (--fuse == 0) throw Error("frayed");
  });
  Cluster cluster = replicas_of(2, 2);
  Pipe undisturbed(cluster, model, device_options());
  Pipe pipe(cluster, model, device_options());
  for (int step = 1; step <= 4; ++step) {
    fuse = step;
    EXPECT_ERROR(train_to(pipe, step), StageError, "frayed");
    train_to(pipe, step);
  }
  train_to(undisturbed, 4);
  EXPECT_TRUE(same_weights(pipe.weights(), undisturbed.weights()));
}

}  // namespace
}  // namespace troupe::test
