// Weights go into a pipe and come out of it as what the caller meant.

#include "models.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/control_flow.hpp"

namespace troupe::test {
namespace {

TEST(PipeWeights, StayAsTheyWereWhenThePipeGoesOn) {
  Cluster cluster = threads_for(2);
  Pipe pipe(cluster, eventful_net(), device_options());
  const TensorDataset data(randn({8, 3}), randn({8, 3}));
  const Weights first = snapshot(pipe.weights());
  for (const auto& change : std::vector<std::function<void()>>{
           [&] { train_to(pipe, 2); }, [&] { pipe.fit(Loader(data, {.batch = 4}), {.steps = 4}); },
           [&] {
             pipe.accumulate(example_for(0).input, example_for(0).target);
             pipe.step();
           },
           [&] { pipe.load(first); }}) {
    train_to(pipe, pipe.steps() == 0 ? 1 : pipe.steps());
    const Weights expected = snapshot(pipe.weights());
    const Weights best = pipe.weights();
    change();
    EXPECT_FALSE(same_weights(pipe.weights(), expected));
    EXPECT_TRUE(same_weights(best, expected));
    pipe.load(best);
    EXPECT_TRUE(same_weights(pipe.weights(), expected));
  }
}

TEST(PipeWeights, NameThatTheModelLacksIsRefused) {
  Cluster cluster = threads_for(1);
  PipeOptions options = plain_options();
  options.weights["l0.wieght"] = LazyTensor::of(zeros({3, 3}));
  EXPECT_ERROR(Pipe(cluster, eventful_net(), options), InputError, "'l0.wieght'");
}

struct Twins : nn::Layer {
  Twins() { nn::tie(first.weight, second.weight); }
  Tensor forward(const Tensor& x) override { return second(tanh(first(x))); }

  nn::Linear& first = add_module<nn::Linear>("first", 3, 3);
  nn::Linear& second = add_module<nn::Linear>("second", 3, 3);
};

TEST(PipeWeights, TieWithinALayerIsOneParameter) {
  Model model;
  model.add<Twins>("twins");
  EXPECT_EQ(tensor_shapes(model).size(), 3);
  Cluster cluster = threads_for(1);
  expect_pipelined_equals_plain(cluster, registered(model), plain_options(),
                                {example_for(0), example_for(1)});
}

/// Ignores its input, but only the device knows that.
struct Bypass : nn::Layer {
  Tensor forward(const Tensor& x) override {
    return cond(
        sum(x) > 1e9, [&](const Tensors&) { return Tensors{x * unused}; },
        [&](const Tensors&) { return Tensors{used.expand(x.shape()) * 1}; })[0];
  }

  Tensor used = add_parameter("used", {3}, nn::init::normal(1));
  Tensor unused = add_parameter("unused", {3}, nn::init::normal(1));
};

TEST(DevicePipeWeights, GraphsDecayNoWeightThatABranchLeavesOut) {
  Model model;
  model.add<nn::Linear>("a", 3, 3);
  model.add<nn::Linear>("b", 3, 3);
  model.add<Bypass>("c");
  const ModelSpec spec = registered(model);
  const auto trained = [&](bool graphs, const Scheduler& schedule) {
    Cluster cluster = threads_for(2);
    PipeOptions options = device_options(3);
    options.graphs = graphs;
    options.schedule = schedule;
    options.balance = {1, 2};
    Pipe pipe(cluster, spec, options);
    train_to(pipe, 3);
    return snapshot(pipe.weights());
  };
  const Weights expected = trained(false, schedules::gpipe);
  EXPECT_TRUE(same_weights(trained(true, schedules::gpipe), expected));
  EXPECT_TRUE(same_weights(trained(true, schedules::zb_h1), expected));
}

}  // namespace
}  // namespace troupe::test
