// Pipelined equals plain, case by case.

#include "models.hpp"
#include "support/expect.hpp"
#include "support/files.hpp"

namespace troupe::test {
namespace {

const ModelSpec deep{"net", Net::mlp({3, 5, 4, 6, 3, 7, 5, 4, 3})};
const ModelSpec noisy{"net", Net::mlp({3, 5, 4, 6, 3, 7, 5, 4, 3}, 0.2)};

Example random_batch(Shape rows) {
  rows.push_back(3);
  return {randn(rows), randn(rows)};
}

TEST(Pipe, EqualsPlainWithDropoutAsShapesAndCountsChange) {
  Cluster cluster = threads_for(4);
  // Fewer microbatches than stages, no multiple of them, and uneven ones.
  const std::vector batches{random_batch({2}), random_batch({9, 4}), random_batch({1, 2}),
                            random_batch({5})};
  each_schedule_and_mode(plain_options(7), [&](const PipeOptions& options) {
    expect_pipelined_equals_plain(cluster, noisy, options, batches);
  });
}

TEST(Pipe, MicrobatchCountDoesNotChangeTheMeanOverValidTargets) {
  Cluster cluster = threads_for(2);
  const Tensor x = randn({7, 3});
  const Tensor y = tensor<int64_t>({ignore_index, ignore_index, 2, 0, ignore_index, 1, 1});
  PipeOptions options = plain_options(1);
  options.loss = "cross_entropy";
  options.clip = 0.01;
  PlainTrainer whole(deep, options);
  const StepResult expected = whole.train_step(x, y);
  for (const int microbatches : {1, 3, 4, 7}) {
    options.microbatches = microbatches;
    Pipe pipe(cluster, deep, options);
    const StepResult result = pipe.train_step(x, y);
    EXPECT_EQ(result.count, 4);
    EXPECT_NEAR(result.loss, expected.loss, 1e-6);
    EXPECT_NEAR(result.grad_norm, expected.grad_norm, 1e-6);
    EXPECT_TRUE(close_weights(pipe.weights(), whole.chain.weights()));
  }
}

TEST(Pipe, MuonLeavesAHeadThatIsTiedToAnEmbeddingToAdamWOnEveryStage) {
  Model model;
  model.add<nn::Embedding>("table", 5, 4);
  model.add<nn::Linear>("hidden", 4, 4);
  model.add<nn::Linear>("head", 4, 5);
  model.ties.push_back({"head.weight", "table.weight"});
  const ModelSpec spec = registered(model);
  const optim::Muon muon{.lr = 0.1, .ns_steps = 3, .adamw = {.lr = 0.01}};
  const auto trained = [&](int stages, const PipeOptions& options) {
    Cluster cluster = threads_for(stages);
    Pipe pipe(cluster, spec, options);
    for (int step = 0; step < 3; ++step) pipe.train_step(arange(5), roll(arange(5), {1}));
    return snapshot(pipe.weights());
  };
  const Weights expected =
      trained(1, {.optimizer = muon.adamw, .groups = {{"hidden.weight", muon}}});
  EXPECT_TRUE(same_weights(trained(3, {.optimizer = muon}), expected));
  EXPECT_FALSE(same_weights(trained(1, {.optimizer = muon.adamw}), expected));
  EXPECT_ERROR(trained(1, {.optimizer = optim::Muon{.eps = 0}}), InputError, "Muon: eps is 0");
}

TEST(Pipe, TwoAccumulationsEqualOneStepOnBothBatches) {
  Cluster cluster = threads_for(2);
  const Example both = random_batch({8});
  Pipe once(cluster, noisy, plain_options(4));
  const StepResult expected = once.train_step(both.input, both.target);

  Pipe twice(cluster, noisy, plain_options(2));
  for (const size_t i : {0, 1}) {
    twice.accumulate(scatter(both.input, 2)[i], scatter(both.target, 2)[i]);
    twice.evaluate(both.input, both.target);
  }
  EXPECT_EQ(twice.step().loss, expected.loss);
  EXPECT_TRUE(same_weights(twice.weights(), once.weights()));
  EXPECT_ERROR(twice.step(), Error, "no gradients");
}

TEST(Pipe, TiedWeightIsSummedAndCountedOnceAcrossProcesses) {
  Net net = Net::mlp({3, 3, 3, 3, 3, 3, 3}, 0.1);
  net.units[0].follows = net.units[5].follows = 2;
  Cluster cluster({.stages = 3});
  const std::vector batches{random_batch({5}), random_batch({5}), random_batch({5})};
  each_schedule_and_mode(plain_options(), [&](const PipeOptions& options) {
    expect_pipelined_equals_plain(cluster, {"net", net}, options, batches);
  });
  EXPECT_FALSE(Pipe(cluster, {"net", net}).weights().contains("l5.linear.weight"));
}

// Graphs keep every gradient as a matrix.
TEST(Pipe, EmbeddingKeptAsRowsTrainsAsAMatrixDoesTiedOrNot) {
  Cluster cluster = threads_for(2);
  const Example batch{randint(0, 5, {4, 3}), randint(0, 64, {4, 3})};
  for (const bool tied : {false, true}) {
    Model model;
    model.add<nn::Embedding>("table", 64, 5);
    model.add<nn::Linear>("a", 5, 5);
    model.add<nn::Linear>("b", 5, 5);
    model.add<nn::Linear>("head", 5, 64);
    if (tied) model.ties.push_back({"table.weight", "head.weight"});
    const ModelSpec spec = registered(model);
    const auto trained = [&](const Scheduler& schedule, bool graphs) {
      PipeOptions options{.microbatches = 4, .loss = "cross_entropy"};
      options.clip = 0.1;
      options.schedule = schedule;
      options.graphs = graphs;
      Pipe pipe(cluster, spec, options);
      for (int step = 0; step < 3; ++step) pipe.train_step(batch.input, batch.target);
      return snapshot(pipe.weights());
    };
    const Weights expected = trained(schedules::one_f_one_b, true);
    EXPECT_TRUE(same_weights(trained(schedules::one_f_one_b, false), expected)) << tied;
    EXPECT_TRUE(same_weights(trained(schedules::zb_v, false), expected)) << tied;
  }
}

TEST(Pipe, AnythingCrossesABoundaryUsedOrNot) {
  Model model;
  model.add<nn::Linear>("first", 3, 3);
  model.add<Lambda>("fan out", [](const Batch& x) -> Batch {
    const Tensor& y = x.tensor();
    return {y,      y > 0, argmax(y, 1), exp(y),
            "text", 2.5,   Value(),      y.size(0) == 2 ? Value(y) : Value(1)};
  });
  model.add<Lambda>("pass on", [](const Batch& x) { return x; });
  model.add<Lambda>("fan in", [](const Batch& x) {
    EXPECT_TRUE(x[4].text() == "text" && x[6].is_null());
    const Tensor y = where(x[1].tensor(), x[0].tensor(), x[2].tensor().unsqueeze(1)) * x[5].real();
    return x[7].is_tensor() ? y + x[3].tensor() : y;
  });
  model.add<nn::Linear>("last", 3, 3);
  model.add<Lambda>("stride 0",
                    [](const Batch& x) { return sum(x.tensor(), 1, true).expand({-1, 3}); });
  const ModelSpec spec = registered(model);
  Cluster cluster = threads_for(3);
  each_schedule_and_mode(plain_options(3), [&](const PipeOptions& options) {
    expect_pipelined_equals_plain(cluster, spec, options, {random_batch({5})});
  });
}

TEST(Pipe, FrozenLayersGetNoUpdateNoStateAndNoBackward) {
  constexpr int64_t width = 256;
  Model model = make_net(Net::mlp({3, width, width, 3}));
  int passes = 0;
  const auto spy = [&](const Batch& x) {
    ++passes;
    EXPECT_FALSE(x.tensor().requires_grad());
    return x;
  };
  model.layers.insert(model.layers.begin() + 2, Model().add<Lambda>("spy", spy));
  Cluster cluster = threads_for(2);
  const Example batch = random_batch({4});
  Pipe pipe(
      cluster, registered(model),
      {.loss = "mse", .frozen = {"l[01].*"}, .balance = {3, 1}, .recompute = Recompute::always});
  const Weights before = snapshot(pipe.weights());
  const int64_t bytes = pipe.memory()[0].in_use;
  pipe.train_step(batch.input, batch.target);
  EXPECT_LT(pipe.memory()[0].in_use - bytes, width * width * 4);
  EXPECT_EQ(passes, 4) << "once per microbatch, with nothing to recompute";
  for (const auto& [name, tensor] : pipe.weights()) {
    EXPECT_EQ(equal(tensor.read(), before.at(name).read()), !name.starts_with("l2")) << name;
  }
}

TEST(Pipe, EvaluationComesInAnyOrderWithoutDropoutOrTraces) {
  Cluster cluster = threads_for(3);
  const auto [x, y] = random_batch({6});
  PipeOptions options = plain_options();
  options.recompute = Recompute::always;
  Pipe pipe(cluster, noisy, options);
  PlainTrainer plain(noisy, options);
  for (int round = 0; round < 2; ++round) {
    plain.chain.train(false);
    const Tensor expected = plain.chain.forward(x).tensor();
    const int64_t bytes = pipe.memory()[0].in_use;
    EXPECT_TRUE(close(pipe.predict(x).tensor(), expected));
    EXPECT_NEAR(pipe.evaluate(x, y).loss, mse_loss(expected, y.tensor()).item(), 1e-5);
    EXPECT_NEAR(pipe.evaluate(TensorDataset(x.tensor(), y.tensor()), 4).loss,
                pipe.evaluate(x, y).loss, 1e-5);
    EXPECT_LE(pipe.memory()[0].in_use, bytes + 1024)
        << "at most the last messages are on their way";
    plain.chain.train();
    EXPECT_NEAR(pipe.train_step(x, y).loss, plain.train_step(x, y).loss, 1e-5);
  }
}

TEST(Pipe, ForwardIsDifferentiableUnderAnyLoss) {
  Cluster cluster({.stages = 2});
  const Tensor first = randn({5, 3}).requires_grad_();
  const Tensor second = randn({3, 3});
  const auto contrast = [](const Tensor& a, const Tensor& b) {
    return logsumexp(matmul(a, b.transpose()));
  };

  Chain chain(deep.make(), plain_options().seed);
  contrast(chain.forward(2 * first).tensor(), chain.forward(second).tensor()).backward();
  optim::Optimizer(chain.parameters(), optim::SGD{.lr = 0.5}).step();
  const Tensor expected = first.grad();

  each_schedule_and_mode(plain_options(), [&](const PipeOptions& options) {
    Pipe pipe(cluster, deep, options);
    first.set_grad({});
    const Tensor abandoned = pipe.forward(second).tensor();
    const Tensor a = pipe.forward(2 * first).tensor();
    contrast(a, pipe.forward(second).tensor()).backward();
    EXPECT_TRUE(pipe.step().applied);
    EXPECT_TRUE(close(first.grad(), expected));
    EXPECT_TRUE(close_weights(pipe.weights(), chain.weights()));
    EXPECT_ERROR(sum(abandoned).backward(), Error, "has taken a step");
  });
}

TEST(Pipe, GroupsHaveTheirOwnRulesAndFollowTheStepsRate) {
  Cluster cluster = threads_for(2);
  const auto [x, y] = random_batch({4});
  PipeOptions options = plain_options(1);
  options.groups = {{"*.bias", optim::SGD{.lr = 2, .weight_decay = 0.1}}};
  Pipe pipe(cluster, deep, options);
  EXPECT_EQ(pipe.train_step(x, y, 0.25).lr, 0.25);

  Chain chain(deep.make(), options.seed);
  mse_loss(chain.forward(x).tensor(), y.tensor()).backward();
  for (const auto& [name, parameter, init] : chain.named_tensors()) {
    const auto rule =
        name.ends_with("bias") ? optim::SGD{.lr = 1, .weight_decay = 0.1} : optim::SGD{.lr = 0.25};
    optim::Optimizer({parameter}, rule).step();
  }
  EXPECT_TRUE(close_weights(pipe.weights(), chain.weights()));
}

TEST(Pipe, FitGoesOnWhereItStopped) {
  Cluster cluster = threads_for(2);
  const TensorDataset data(randn({20, 3}), randn({20, 3}));
  const Loader loader(data, {.batch = 6});
  const auto lr = warmup_cosine(0.5, 0, 2, 9);
  Pipe by_hand(cluster, noisy, plain_options());
  for (int step = 0; step < 9; ++step)
    by_hand.train_step(loader.batch(step).input, loader.batch(step).target, lr(step + 1));

  Pipe pipe(cluster, noisy, plain_options());
  EXPECT_EQ(
      pipe.fit(loader, {9, lr, [](const StepResult& result) { return result.step < 4; }}).step, 4);
  PipeOptions resuming = plain_options();
  resuming.weights = pipe.weights();
  resuming.steps_taken = pipe.steps();
  Pipe resumed(cluster, noisy, resuming);
  resumed.fit(loader, {9, lr, [&](const StepResult& result) {
                         const Example own = loader.batch(result.step);
                         if (result.step == 6) resumed.train_step(own.input, own.target, lr(7));
                         return true;
                       }});
  EXPECT_TRUE(same_weights(resumed.weights(), by_hand.weights()));
  EXPECT_EQ(pipe.fit(loader, {9, lr}).step, 9);
  EXPECT_TRUE(same_weights(pipe.weights(), by_hand.weights()));
}

TEST(Pipe, SavedWeightsLoadIntoAnyOtherSplit) {
  const TempDir folder;
  Cluster three = threads_for(3);
  Pipe saved(three, deep, {.seed = 1});
  saved.save(folder / "weights");

  Cluster two({.stages = 2});
  Pipe pipe(two, deep, {.seed = 2});
  Weights partial = snapshot(saved.weights());
  partial.erase("l7.linear.bias");
  EXPECT_ERROR(pipe.load(partial), InputError, "no tensor 'l7.linear.bias'");
  EXPECT_TRUE(same_weights(pipe.weights(), Chain(deep.make(), 2).weights()));
  pipe.load(folder / "weights");
  EXPECT_TRUE(same_weights(pipe.weights(), saved.weights()));
  EXPECT_TRUE(
      same_weights(Pipe(two, deep, {.seed = 1, .weights = partial}).weights(), saved.weights()));
}

TEST(Pipe, ConstructorMayAdjustItsParameters) {
  struct Damped : nn::Linear {
    Damped() : Linear(3, 3) { weight *= 1e-3; }
  };
  Model model;
  model.add<Damped>("damped");
  Cluster cluster = threads_for(1);
  const double largest =
      max(abs(Pipe(cluster, registered(model)).weights().at("damped.weight").read())).item();
  EXPECT_TRUE(largest > 1e-5 && largest < 1e-3) << largest;
}

}  // namespace
}  // namespace troupe::test
