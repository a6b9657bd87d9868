// Pipelines on the device under test: on the CPU, or on GPUs that are real or emulated.

#include <atomic>
#include <csignal>

#include "harness/harness.hpp"
#include "models.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

/// The weights after two steps with uneven microbatches, and the losses as one more tensor.
Weights trained_on(Cluster& cluster, const PipeOptions& options,
                   const ModelSpec& model = eventful_net()) {
  const UseRandomKey key(1);
  Pipe pipe(cluster, model, options);
  std::vector<double> losses;
  for (int step = 0; step < 2; ++step) {
    const Tensor x = randn({9, 3});
    losses.push_back(pipe.train_step(x, -x).loss);
    losses.push_back(pipe.evaluate(x, -x).loss);
  }
  Weights weights = snapshot(pipe.weights());
  weights["losses"] = LazyTensor::of(tensor(losses));
  return weights;
}

void expect_no_split_matters(Precision precision, bool graphs) {
  PipeOptions options = device_options();
  options.precision = precision;
  Cluster one = threads_for(1);
  const Weights expected = trained_on(one, options);
  options.graphs = graphs;
  Cluster three = threads_for(3);
  each_schedule_and_mode(options, [&](const PipeOptions& variant) {
    EXPECT_TRUE(same_weights(trained_on(three, variant), expected));
  });
}

TEST(DevicePipe, NoSplitOrScheduleChangesABitInFp32) {
  expect_no_split_matters(Precision::fp32, false);
}

TEST(DevicePipe, NoSplitOrScheduleChangesABitInBf16) {
  expect_no_split_matters(Precision::bf16, false);
}

TEST(DevicePipe, ReplayingFromGraphsChangesNoBit) {
  expect_no_split_matters(Precision::fp32, true);
}

TEST(DevicePipe, EqualsPlainTrainingOnTheCpu) {
  PipeOptions options = device_options();
  options.optimizer = optim::SGD{.lr = 0.5};
  Cluster cluster = threads_for(2);
  const Example batch{randn({9, 3}), randn({9, 3})};
  expect_pipelined_equals_plain(cluster, eventful_net(), options, {batch, batch});
}

TEST(DevicePipe, Bf16ComputesOtherBitsNearbyAndKeepsTheWeightsInF32) {
  PipeOptions options = device_options();
  Cluster cluster = threads_for(2);
  const Tensor exact = trained_on(cluster, options).at("losses").read();
  options.precision = Precision::bf16;
  const Weights mixed = trained_on(cluster, options);
  EXPECT_FALSE(same_bits(mixed.at("losses").read(), exact));
  EXPECT_TRUE(close(mixed.at("losses").read(), exact, 0.01));
  EXPECT_EQ(mixed.at("l0.linear.weight").dtype, DType::f32);
}

TEST(DevicePipe, ProcessesGiveTheBitsOfThreads) {
  PipeOptions options = device_options();
  options.precision = Precision::bf16;
  Cluster one = threads_for(1);
  const Weights expected = trained_on(one, options);
  options.graphs = true;
  Cluster processes({.stages = 3});
  EXPECT_TRUE(same_weights(trained_on(processes, options), expected));
}

TEST(DevicePipe, StagesMayShareAGpu) {
  REQUIRE_CUDA(1);
  PipeOptions options = device_options();
  Cluster one = threads_for(1);
  const Weights expected = trained_on(one, options);
  for (const bool in_process : {true, false}) {
    Cluster three({.stages = 3, .in_process = in_process});
    options.devices = {cuda(0)};
    EXPECT_TRUE(same_weights(trained_on(three, options), expected));
    if (Devices::all_gpus().local_stages() < 2) continue;
    options.devices = Devices::parse("cuda:1,cuda:0");
    EXPECT_TRUE(same_weights(trained_on(three, options), expected));
    EXPECT_EQ(Pipe(three, eventful_net(), options).devices(),
              (std::vector{cuda(1), cuda(0), cuda(1)}));
  }
}

TEST(DevicePipe, DefaultIsOneStagePerGpuAndAListMustFit) {
  REQUIRE_CUDA(2);
  PipeOptions options = device_options();
  Cluster two = threads_for(2);
  Pipe pipe(two, eventful_net(), options);
  EXPECT_EQ(pipe.devices(), (std::vector{cuda(0), cuda(1)}));
  EXPECT_GT(pipe.memory()[1].in_use, 0);
  EXPECT_GE(options.devices.local_stages(), 2);

  options.devices = {cuda(0), cuda(1), cuda(0)};
  EXPECT_ERROR(Pipe(two, eventful_net(), options), InputError, "3 GPUs are listed for 2 stages");
  options.devices = {cuda(999)};
  EXPECT_ERROR(Pipe(two, eventful_net(), options), InputError, "cuda:999");
}

/// Linear, `middle`, BatchNorm and Linear, to be split after `middle`.
ModelSpec around(const std::function<Batch(const Batch&)>& middle) {
  Model model;
  model.add<nn::Linear>("first", 3, 4);
  model.add<Lambda>("middle", middle);
  model.add<nn::BatchNorm>("norm", 4);
  model.add<nn::Linear>("last", 4, 3);
  return registered(std::move(model));
}

PipeOptions split_in_the_middle() {
  PipeOptions options = device_options();
  options.schedule = schedules::one_f_one_b;
  options.balance = {2, 2};
  return options;
}

TEST(DevicePipe, SteadyPassesAreReplayedWithTheirRunningStatistics) {
  std::atomic<int> calls = 0;
  const ModelSpec model = around([&](const Batch& x) { return ++calls, x; });
  Cluster cluster = threads_for(2);
  PipeOptions options = split_in_the_middle();
  const Weights expected = trained_on(cluster, options, model);
  options.graphs = true;
  EXPECT_TRUE(same_weights(trained_on(cluster, options, model), expected));

  Pipe pipe(cluster, model, options);
  const auto calls_in_step = [&](int64_t rows) {
    calls = 0;
    pipe.train_step(randn({rows, 3}), randn({rows, 3}));
    return calls.load();
  };
  for (const int64_t rows : {8, 12}) {
    EXPECT_EQ(calls_in_step(rows), 1 + 2 * 2) << "one plain pass, and two captures in flight";
    EXPECT_EQ(calls_in_step(rows), 0);
  }
}

TEST(DevicePipe, LayerThatCannotBeCapturedIsNamed) {
  const ModelSpec model =
      around([](const Batch& x) -> Batch { return x.tensor() * max(x.tensor()).item(); });
  Cluster cluster = threads_for(2);
  PipeOptions options = split_in_the_middle();
  options.graphs = true;
  Pipe pipe(cluster, model, options);
  EXPECT_ERROR(pipe.train_step(randn({8, 3}), randn({8, 3})), StageError,
               "layer 'middle': cannot read a value on the host while capturing");
  EXPECT_EQ(pipe.predict(randn({8, 3})).tensor().shape(), (Shape{8, 3}));
}

TEST(DevicePipe, CallersOwnLossReachesTheInputThroughTheStages) {
  Cluster cluster = threads_for(2);
  PipeOptions options = device_options();
  options.graphs = true;
  const ModelSpec model{"net", Net::mlp({3, 5, 4, 3})};
  Pipe pipe(cluster, model, options);
  Chain plain(model.make(), options.seed);
  const Tensor x = randn({8, 3}).requires_grad_();
  EXPECT_TRUE(close(autograd::grad(sum(square(pipe.forward(x).tensor())), {x})[0],
                    autograd::grad(sum(square(plain.forward(x).tensor())), {x})[0], 1e-4, 1e-5));
}

TEST(DevicePipe, RunningOutOfMemoryNamesStageSizeAndRemedyAndThePipeGoesOn) {
  std::atomic<int> until_fault = 0;
  const ModelSpec model = around([&](const Batch& x) {
    if (--until_fault == 0) empty({int64_t{1} << 50}, {DType::u8, x.tensor().device()});
    return x;
  });
  Cluster cluster = threads_for(2);
  const Tensor x = randn({8, 3});
  Pipe spared(cluster, model, split_in_the_middle());
  Pipe pipe(cluster, model, split_in_the_middle());
  for (const int microbatch : {0, 3, 1}) {
    until_fault = microbatch + 1;
    try {
      pipe.train_step(x, -x);
      ADD_FAILURE() << "the step did not fail";
    } catch (const StageError&) {
      for (const char* part :
           {"stage 0", "layer 'middle'", " 1073741824", " MiB", "; use more microbatches"}) {
        EXPECT_TRUE(current_error_says(part));
      }
    }
    EXPECT_EQ(pipe.train_step(x, -x).loss, spared.train_step(x, -x).loss);
  }
  EXPECT_TRUE(same_weights(pipe.weights(), spared.weights()));
}

TEST(DevicePipe, FailureAnywhereInAPassLeavesNoTransferBehind) {
  std::atomic<int> until_fault = 0;
  const auto count_down = [&] {
    if (--until_fault == 0) throw Error("a planned fault");
  };
  const auto faulty = [&](const Batch& x) -> Batch {
    count_down();
    return autograd::record("faulty", {x.tensor()}, x.tensor(),
                            [&](const Tensor& grad, autograd::Needs) {
                              return count_down(), autograd::Gradients{grad};
                            });
  };
  Model layers;
  for (int i = 0; i < 3; ++i) {
    layers.add<nn::Linear>(fmt::format("linear{}", i), 3, 3);
    layers.add<Lambda>(fmt::format("faulty{}", i), faulty);
  }
  const ModelSpec model = registered(std::move(layers));
  const Tensor x = randn({3, 3});
  Cluster cluster = threads_for(3);
  for (const auto& [name, scheduler] : schedules::all()) {
    PipeOptions options = device_options();
    options.schedule = scheduler;
    Pipe spared(cluster, model, options);
    Pipe pipe(cluster, model, options);
    for (const int calls : {1, 6, 11, 18}) {  // 3 layers, 3 microbatches and 2 directions.
      until_fault = calls;
      EXPECT_ERROR(pipe.train_step(x, -x), StageError, "a planned fault") << name << " " << calls;
      EXPECT_EQ(pipe.train_step(x, -x).loss, spared.train_step(x, -x).loss);
    }
  }
}

TEST(DevicePipe, ADeadPeersSurvivorTakesOverAndServesOn) {
  const Process first("/proc/self/exe", {"node"});
  const Process second("/proc/self/exe", {"node"});
  const Tensor x = randn({4, 3});
  {
    Cluster cluster({.nodes = {first.address(), second.address()}});
    Pipe pipe(cluster, eventful_net(), device_options());
    pipe.train_step(x, x);
    second.signal(SIGKILL);
    Cluster here = threads_for(1);
    Pipe undisturbed(here, eventful_net(), device_options());
    undisturbed.train_step(x, x);
    EXPECT_EQ(pipe.train_step(x, x).loss, undisturbed.train_step(x, x).loss);
    EXPECT_EQ(pipe.workers().size(), 1);
  }
  Cluster next({.nodes = {first.address()}});
  EXPECT_TRUE(Pipe(next, eventful_net(), device_options()).train_step(x, x).applied);
}

TEST(DevicePipe, TargetOutOfRangeFailsTheStepAndChangesNoWeight) {
  Cluster cluster = threads_for(2);
  PipeOptions options = device_options();
  options.loss = "cross_entropy";
  options.schedule = schedules::one_f_one_b;
  Pipe pipe(cluster, eventful_net(), options);
  const Weights before = snapshot(pipe.weights());
  const Tensor x = randn({4, 3});
  const Tensor wrong = tensor<int64_t>({0, 1, 2, 3});
  EXPECT_ERROR(pipe.train_step(x, wrong), StageError, "stage 1");
  EXPECT_ERROR(pipe.evaluate(x, wrong), StageError, "stage 1");
  EXPECT_TRUE(same_weights(pipe.weights(), before));
  EXPECT_TRUE(pipe.train_step(x, minimum(wrong, 2)).applied);
}

TEST(GpuList, IsParsedOrRefusedWithTheReason) {
  EXPECT_FALSE(Devices::parse("cpu").is_cuda());
  EXPECT_EQ(Devices::parse("cpu").local_stages(), 0);
  EXPECT_TRUE(Devices::parse("cuda").is_cuda());
  EXPECT_TRUE(Devices::parse("cuda").list().empty());
  EXPECT_EQ(Devices::parse("cuda:2,cuda:0").list(), (std::vector{cuda(2), cuda(0)}));
  for (const char* text :
       {"", "gpu", "cuda:", "cuda:-1", "cuda:1x", "cuda:0,", "cuda:99999999999"}) {
    EXPECT_ERROR(Devices::parse(text), InputError, "is not a device; use cpu, cuda or") << text;
  }
  EXPECT_TRUE(Devices::parse("cpu,cuda:0").is_mixed());
  EXPECT_FALSE(Devices::parse("cuda:1,cuda:0").is_mixed());
}

TEST(DevicePipe, StagesOnTheCpuAndOnGpusShareAJob) {
  REQUIRE_CUDA(2);
  const Example batch{randn({9, 3}), randn({9, 3})};
  for (const char* devices : {"cuda:0,cpu,cuda:1", "cpu,cuda:0,cuda:1", "auto"}) {
    SCOPED_TRACE(devices);
    PipeOptions options = device_options();
    options.optimizer = optim::SGD{.lr = 0.5};
    options.devices = Devices::parse(devices);
    Cluster cluster({.stages = 3});
    expect_pipelined_equals_plain(cluster, eventful_net(), options, {batch, batch});
  }
}

TEST(DevicePipe, CopiesOfAWeightAreNeverUpdatedByBothTheCpuAndAGpu) {
  REQUIRE_CUDA(1);
  PipeOptions options = device_options();
  options.devices = Devices::parse("cuda:0,cpu");
  Cluster replicas({.stages = 1, .replicas = 2});
  EXPECT_ERROR(Pipe(replicas, eventful_net(), options), InputError, "would drift apart");
  Cluster stages({.stages = 2});
  const std::vector<int> placement = Pipe(stages, eventful_net(), options).plan().placement;
  EXPECT_EQ(placement.front(), placement.back());
  options.schedule = schedules::gpipe;
  EXPECT_ERROR(Pipe(stages, eventful_net(), options), InputError, "'l0.linear.weight' would have");
}

}  // namespace
}  // namespace troupe::test
