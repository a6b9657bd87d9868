#include <csignal>

#include <gmock/gmock.h>

#include "driver/recovery_fixture.hpp"
#include "support/expect.hpp"
#include "troupe/actors/interrupt.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

TEST_F(DeviceRecovery, FitGoesBackToItsCheckpointAndReportsEachStepOnce) {
  make_no_backups();
  keep_checkpoints(100);
  const TensorDataset data(randn({30, 3}), randn({30, 3}));
  const Loader loader(data, {.batch = 7});
  FitOptions fit{.steps = 9, .lr = warmup_cosine(0.1, 0.01, 2, 9)};
  const Weights expected = undisturbed_weights(options, [&](Pipe& pipe) { pipe.fit(loader, fit); });

  Cluster cluster({.stages = 2});
  Pipe pipe(cluster, eventful_net(), options);
  std::vector<int64_t> reported;
  fit.on_step = [&](const StepResult& result) {
    reported.push_back(result.step);
    if (result.step == 4) pipe.checkpoint();
    if (result.step == 2 || result.step == 6) kill_stage(pipe, result.step == 2 ? 0 : 1);
    return true;
  };
  pipe.fit(loader, fit);
  kill_stage(pipe, 0);
  EXPECT_TRUE(same_weights(pipe.weights(), expected));
  EXPECT_THAT(reported, ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 9));
  EXPECT_THAT(log.steps(Kind::rollback), ElementsAre(0, 4, 9));
  EXPECT_THAT(replayed, ElementsAre(1, 2, 5, 6));
}

TEST_F(Recovery, AReplayAndAResumeReadEachSampleInItsEpoch) {
  struct Drifting final : EpochDataset {
    int64_t size() const override { return 5; }
    Example get_in_epoch(int64_t index, int64_t epoch) const override {
      return {full({3}, 0.1 * static_cast<double>(index)),
              full({3}, 0.1 * static_cast<double>(epoch))};
    }
  } const data;
  const auto doubled = [](const std::vector<Example>& samples) {
    const Example batch = default_collate(samples);
    return Example{2 * batch.input.tensor(), batch.target};
  };
  const Loader loader(data, {.batch = 4, .collate = doubled});
  const Weights expected = undisturbed_weights(options, [&](Pipe& pipe) {
    for (int64_t step = 0; step < 7; ++step) {
      const Example batch = loader.batch(step);
      pipe.train_step(batch.input, batch.target);
    }
  });

  make_no_backups();
  keep_checkpoints(100);
  Cluster cluster({.stages = 2});
  {
    Pipe pipe(cluster, eventful_net(), options);
    pipe.fit(loader, {.steps = 5, .on_step = [&](const StepResult& result) {
                        if (result.step == 3) kill_stage(pipe, 1);
                        return true;
                      }});
  }
  EXPECT_THAT(replayed, ElementsAre(1, 2, 3));
  options.checkpoints.earlier = CheckpointOptions::Earlier::resume;
  Pipe pipe(cluster, eventful_net(), options);
  EXPECT_EQ(pipe.fit(loader, {.steps = 7}).step, 7);
  EXPECT_THAT(log.steps(Kind::resume), ElementsAre(5));
  EXPECT_TRUE(same_weights(pipe.weights(), expected));
  const Example all = doubled({data.get(0), data.get(1), data.get(2), data.get(3), data.get(4)});
  EXPECT_EQ(pipe.evaluate(data, 5, doubled).loss, pipe.evaluate(all.input, all.target).loss);
}

TEST_F(Recovery, ACallersOwnLoopSurvivesALossBetweenAnyTwoCalls) {
  const auto train = [](Pipe& pipe, const std::function<void()>& mishap) {
    const Tensor reused = example_for(0).input.tensor().clone();
    pipe.accumulate(reused, reused);
    reused *= 2;
    mishap();
    pipe.accumulate(reused, reused);
    mishap();
    pipe.step(0.02);

    pipe.accumulate(reused, reused);
    EXPECT_THROW(pipe.accumulate(reused, ones({9, 2})), StageError);
    const Tensor input = reused.clone().requires_grad_();
    const Tensor output = pipe.forward(input).tensor();
    pipe.forward(reused);
    mishap();
    sum(square(output)).backward();
    mishap();
    pipe.step();

    Weights halved = snapshot(pipe.weights());
    for (const auto& [name, tensor] : halved) tensor.read() *= 0.5;
    pipe.load(halved);
    pipe.train_step(input.grad(), reused);
    mishap();
  };
  Cluster donor = threads_for(1);
  options.weights = snapshot(Pipe(donor, eventful_net(), {.seed = 99}).weights());
  const Weights expected = undisturbed_weights(options, [&](Pipe& pipe) { train(pipe, [] {}); });

  Cluster cluster({.stages = 2});
  Pipe pipe(cluster, eventful_net(), options);
  int victim = 0;
  train(pipe, [&] { kill_stage(pipe, victim++ % 2); });
  EXPECT_TRUE(same_weights(pipe.weights(), expected));
  EXPECT_EQ(log.steps(Kind::rollback).size(), 5);
}

TEST_F(Recovery, ALossDuringACheckpointOrARecoveryIsRecoveredToo) {
  keep_checkpoints(2);
  Cluster cluster({.stages = 3});
  std::optional<Pipe> pipe;
  int further_losses = 2;
  options.on_event = [&](const PipeEvent& event) {
    log.events.push_back(event);
    if (event.kind == Kind::rollback && further_losses > 0) kill_stage(*pipe, further_losses--);
  };
  pipe.emplace(cluster, eventful_net(), options);
  train_to(*pipe, 4);
  kill_stage(*pipe, 0);
  train_to(*pipe, 7);
  EXPECT_EQ(log.steps(Kind::loss).size(), 3);
  EXPECT_TRUE(is_undisturbed(*pipe));
}

TEST_F(Recovery, ACheckpointInTheMiddleOfAStepIsABaseUnlessWeightsWereLoadedInIt) {
  make_no_backups();
  const Batch input = example_for(0).input;
  const Batch target = example_for(0).target;
  const auto train = [&](Pipe& pipe, const std::function<void()>& checkpoint) {
    for (int step = 0; step < 3; ++step) {
      pipe.accumulate(input, target);
      checkpoint();
      pipe.train_step(target, input);
    }
  };
  const Weights expected = undisturbed_weights(options, [&](Pipe& pipe) { train(pipe, [] {}); });
  keep_checkpoints(100);
  Cluster cluster({.stages = 2});
  Pipe pipe(cluster, eventful_net(), options);
  train(pipe, [&] { pipe.checkpoint(); });
  kill_stage(pipe, 0);
  EXPECT_TRUE(same_weights(pipe.weights(), expected));
  EXPECT_THAT(log.steps(Kind::rollback), ElementsAre(2));

  pipe.checkpoint();
  pipe.accumulate(input, target);
  pipe.load(expected);
  pipe.checkpoint();
  kill_stage(pipe, 0);
  EXPECT_ERROR(pipe.step(), NodeError, "cannot be replayed");
}

TEST_F(Recovery, LoadedWeightsAreCopiedOrCheckpointed) {
  make_no_backups();
  Cluster cluster({.stages = 2});
  for (const bool fits : {true, false}) {
    if (!fits) keep_checkpoints(100);
    if (!fits) options.recovery.replay_bytes = 300;
    Pipe pipe(cluster, eventful_net(), options);
    Pipe teacher(cluster, eventful_net(), {.loss = "mse", .seed = 3, .on_event = log.listener()});
    const Weights expected = snapshot(teacher.weights());
    pipe.load(teacher.weights());
    train_to(teacher, 1);
    kill_stage(pipe, 1);
    EXPECT_TRUE(same_weights(pipe.weights(), expected));
  }
}

TEST_F(Recovery, AFitThatThrowsLeavesACurrentCheckpointUsable) {
  make_no_backups();
  keep_checkpoints(100);
  const TensorDataset data(randn({8, 3}), randn({8, 3}));
  Cluster cluster({.stages = 2});
  Pipe pipe(cluster, eventful_net(), options);
  const auto stop = [&](const StepResult&) -> bool {
    pipe.checkpoint();
    throw Error("enough");
  };
  EXPECT_ERROR(pipe.fit(Loader(data, {.batch = 4}), {.steps = 9, .on_step = stop}), Error,
               "enough");
  const Weights expected = snapshot(pipe.weights());
  kill_stage(pipe, 0);
  EXPECT_TRUE(same_weights(pipe.weights(), expected));
}

TEST_F(Recovery, ASpareThatAnotherDriverHasTakenIsPassedOver) {
  RunningNodes nodes(3);
  Cluster cluster({.nodes = nodes.addresses, .replicas = 2});
  Pipe pipe(cluster, eventful_net(), options);
  Cluster rival({.nodes = {nodes.addresses[2]}});
  const Pipe theirs(rival, eventful_net());
  train_to(pipe, 2);
  nodes.kill(0);
  train_to(pipe, 4);
  EXPECT_THAT(log.text(), HasSubstr("busy with another driver's job"));
  EXPECT_TRUE(is_undisturbed(pipe, 2));
}

TEST_F(Recovery, ANodeThatIsToldToEndStaysUntilTheJobHasMovedOffIt) {
  RunningNodes nodes(2);
  Cluster cluster({.nodes = nodes.addresses});
  Pipe pipe(cluster, eventful_net(), options);
  train_to(pipe, 3);
  const TempDir scratch;
  ::setenv("TMPDIR", scratch.path().c_str(), 1);
  nodes[0].signal(SIGTERM);
  train_until_on(pipe, 1);
  ::unsetenv("TMPDIR");
  EXPECT_EQ(nodes[0].wait(), 128 + SIGTERM);
  EXPECT_THAT(replayed, testing::IsEmpty());
  EXPECT_TRUE(std::filesystem::is_empty(scratch.path()));
  EXPECT_TRUE(is_undisturbed(pipe));
}

TEST_F(Recovery, ALoadThatFailsHalfWayIsUndone) {
  Cluster cluster({.stages = 2});
  Pipe pipe(cluster, eventful_net(), options);
  const TempDir files;
  pipe.save(files / "first.safetensors");
  train_to(pipe, 2);
  Weights damaged = read_safetensors(files / "first.safetensors");
  damaged.rbegin()->second.read = []() -> Tensor { throw Error("a bad sector"); };
  EXPECT_ERROR(pipe.load(damaged), Error, "a bad sector");
  EXPECT_TRUE(is_undisturbed(pipe));

  // Weights that are too large to keep are read while they are loaded.
  keep_checkpoints(1);
  options.recovery.replay_bytes = 1;
  Pipe frugal(cluster, eventful_net(), options);
  train_to(frugal, 2);
  EXPECT_ERROR(frugal.load(damaged), Error, "a bad sector");
  EXPECT_TRUE(is_undisturbed(frugal));
}

TEST_F(Recovery, ACallbackThatThrowsLeavesThePipeUsable) {
  make_no_backups();
  options.on_replay = [](const StepResult&) { throw Error("not now"); };
  Cluster cluster({.stages = 2});
  Pipe pipe(cluster, eventful_net(), options);
  train_to(pipe, 2);
  kill_stage(pipe, 0);
  EXPECT_ERROR(train_to(pipe, 3), Error, "not now");
  train_to(pipe, 4);
  EXPECT_TRUE(is_undisturbed(pipe));
}

TEST_F(Recovery, ANodeThatIsToldToEndStaysThroughPredictions) {
  RunningNodes nodes(2);
  Cluster cluster({.nodes = nodes.addresses});
  Pipe pipe(cluster, eventful_net(), options);
  nodes[0].signal(SIGTERM);
  ASSERT_TRUE(eventually([&] {
    pipe.predict(ones({2, 3}));
    return log.text().find("is shutting down") != std::string::npos;
  }));
  pipe.predict(ones({2, 3}));
  EXPECT_THAT(log.steps(Kind::rollback), testing::IsEmpty());
}

TEST_F(Recovery, ALocalNodeThatDiesBetweenCallsStaysInTheCluster) {
  Cluster cluster({.stages = 2});
  const NodeId doomed = cluster.workers()[1].node;
  {
    const Pipe pipe(cluster, eventful_net(), options);
    kill_stage(pipe, 1);
    ASSERT_TRUE(eventually([&] { return cluster.places()[1].node != doomed; }));
  }
  EXPECT_EQ(survey(cluster).size(), 2);
  options.recovery.attempts = 0;
  EXPECT_EQ(Pipe(cluster, eventful_net(), options).workers().size(), 2);
}

TEST_F(Recovery, ACallbackThatThrowsAsThePipeEndsDoesNotAbort) {
  keep_checkpoints(1);
  int calls = 0;
  options.on_event = [&](const PipeEvent&) { throw Error("call {}", ++calls); };
  Cluster cluster = threads_for(1);
  {
    Pipe pipe(cluster, eventful_net(), options);
    train_to(pipe, 1);
  }
  EXPECT_EQ(calls, 2) << "for the checkpoint, and for the first call's error";
}

TEST_F(Recovery, WeightsThatAreNotKeptMayComeFromThePipeItself) {
  Cluster cluster = threads_for(2);
  Pipe pipe(cluster, {"net", Net::mlp({3, 3, 3, 3})}, options);
  Weights weights = pipe.weights();
  const LazyTensor source = weights.at("l0.linear.weight");
  weights.at("l1.linear.weight") = source;
  weights.at("l2.linear.weight").read = [&] { return 2 * source.read(); };
  pipe.load(weights);
  EXPECT_TRUE(same_bits(pipe.weights().at("l1.linear.weight").read(), source.read()));
  EXPECT_TRUE(same_bits(pipe.weights().at("l2.linear.weight").read(), 2 * source.read()));
}

TEST_F(Recovery, ASignalEndsTheWaitForANode) {
  keep_checkpoints(100);
  RunningNodes nodes(1);
  Cluster cluster({.nodes = nodes.addresses, .node = {.patience = 1h}});
  options.on_event = [](const PipeEvent& event) {
    if (event.text.ends_with("for a node to return")) std::raise(SIGTERM);
  };
  Pipe pipe(cluster, eventful_net(), options);
  nodes.kill(0);
  EXPECT_ERROR(train_to(pipe, 1), Interrupted, "stopped by signal 15");
}

TEST_F(Recovery, ADamagedCheckpointIsPassedOver) {
  make_no_backups();
  keep_checkpoints(2);
  Cluster cluster({.stages = 2});
  Pipe pipe(cluster, eventful_net(), options);
  train_to(pipe, 4);
  pipe.checkpoint();
  write_file(folder / "step-00000004/tensors.bin", "");
  kill_stage(pipe, 1);
  EXPECT_TRUE(is_undisturbed(pipe));
  EXPECT_THAT(log.steps(Kind::rollback), ElementsAre(2));
}

TEST_F(Recovery, TheModelIsCutOverWhatIsLeftAndANodeThatReturnsIsTakenBack) {
  options.balance = {1, 2, 3};
  for (const bool with_folder : {false, true}) {
    if (with_folder) keep_checkpoints(3);
    RunningNodes nodes(3);
    Cluster cluster({.nodes = nodes.addresses});
    Pipe pipe(cluster, eventful_net(), options);
    train_to(pipe, 4);
    nodes.kill(0);
    nodes.kill(2);
    train_to(pipe, 5);
    EXPECT_EQ(pipe.workers().size(), 1);
    nodes.start(2);
    train_until_on(pipe, 2);
    nodes.start(0);
    train_until_on(pipe, 3);
    EXPECT_EQ(pipe.plan().balance, options.balance);
    train_to(pipe, pipe.steps() + 1);
    EXPECT_TRUE(is_undisturbed(pipe));
  }
}

TEST_F(Recovery, AFrozenNodeThatWakesAfterTheJobHasMovedOnDoesNoHarm) {
  keep_checkpoints(3);
  RunningNodes nodes(2);
  Cluster cluster({.nodes = nodes.addresses, .node = {.patience = 2s}});
  Pipe pipe(cluster, eventful_net(), options);
  train_to(pipe, 4);
  nodes[1].signal(SIGSTOP);
  train_to(pipe, 8);
  EXPECT_THAT(log.text(), HasSubstr("did not answer for 2 s"));
  nodes[1].signal(SIGCONT);
  train_until_on(pipe, 2);
  train_to(pipe, pipe.steps() + 1);
  EXPECT_TRUE(is_undisturbed(pipe));
}

TEST_F(Recovery, ReplicasShareANodeRatherThanChangeTheirNumber) {
  keep_checkpoints(2);
  RunningNodes nodes(4);
  Cluster cluster({.nodes = nodes.addresses, .replicas = 2});
  Pipe pipe(cluster, eventful_net(), options);
  for (const int victim : {3, 0, 1}) {
    train_to(pipe, pipe.steps() + 3);
    nodes.kill(victim);
  }
  train_to(pipe, 11);
  ASSERT_EQ(pipe.workers().size(), 2);
  EXPECT_EQ(pipe.workers()[0].node, pipe.workers()[1].node);
  EXPECT_TRUE(is_undisturbed(pipe, 2));
}

TEST_F(Recovery, NodesOnOneHostShareItsMemory) {
  const RunningNodes nodes(2);
  Cluster cluster({.nodes = nodes.addresses});
  const auto half = static_cast<double>(available_memory()) / 2;
  for (const Capacity& stage : survey(cluster)) EXPECT_NEAR(stage.bytes, half, half / 2);
}

TEST_F(Recovery, ItStopsWhereTheRestCannotHoldTheModel) {
  keep_checkpoints(2);
  RunningNodes nodes(2);
  nodes.addresses[1].host = "localhost";  // So that each counts as a machine of its own.
  Cluster cluster({.nodes = nodes.addresses, .node = {.patience = 2s}});
  options.recovery.wait_for_nodes = 1s;
  options.costs.assign(6, {.state_bytes = survey(cluster).front().bytes / 4});
  Pipe pipe(cluster, eventful_net(), options);
  train_to(pipe, 2);
  pipe.checkpoint();
  nodes.kill(1);
  EXPECT_ERROR(train_to(pipe, 3), NodeError, "the nodes that are left cannot hold the model");
  EXPECT_ERROR(train_to(pipe, 3), NodeError, "can be resumed from");
}

TEST_F(Recovery, KeptBatchesStayWithinTheirLimit) {
  make_no_backups();
  options.recovery.replay_bytes = 1000;
  Cluster cluster({.stages = 2});
  {
    Pipe pipe(cluster, eventful_net(), options);
    train_to(pipe, 4);
    kill_stage(pipe, 0);
    EXPECT_ERROR(train_to(pipe, 5), NodeError, "give the pipe a folder for checkpoints");
  }
  keep_checkpoints(1000);
  Pipe pipe(cluster, eventful_net(), options);
  train_to(pipe, 7);
  kill_stage(pipe, 0);
  EXPECT_TRUE(is_undisturbed(pipe));
  EXPECT_THAT(log.steps(Kind::checkpoint), ElementsAre(3, 6));
}

TEST_F(Recovery, FirstWeightsThatHaveChangedAreNotReplayed) {
  const Tensor bias = ones({3});
  options.weights = {{"l0.linear.bias", LazyTensor::of(bias)}};
  Cluster cluster({.stages = 2});
  Pipe pipe(cluster, eventful_net(), options);
  bias += 1;
  kill_stage(pipe, 0);
  EXPECT_ERROR(train_to(pipe, 1), NodeError, "'l0.linear.bias' that was loaded has changed");
}

TEST_F(Recovery, AFailureThatRepeatsStopsTheJobWithAWholeCheckpoint) {
  keep_checkpoints(1);
  options.recovery.attempts = 2;
  Cluster cluster({.stages = 2});
  Pipe pipe(cluster, "moody", options);
  train_to(pipe, 1);
  pipe.checkpoint();
  EXPECT_ERROR(
      pipe.train_step(full({1, 3}, -1000.0), ones({1, 3})), NodeError,
      "killed by signal 9 (Killed); 2 recoveries have not brought the job any further; the run "
      "can be resumed from " +
          (folder / "step-00000001").string());
}

TEST_F(Recovery, ALongComputationIsNotSilence) {
  const char* wanted = std::getenv("TROUPE_LONG_STEP_SECONDS");
  const double seconds = wanted != nullptr ? std::stod(wanted) : 4;
  Cluster cluster({.stages = 2, .node = {.patience = 2s}});
  Pipe pipe(cluster, "moody", options);
  pipe.train_step(full({1, 3}, 1000 * seconds), ones({1, 3}));
  EXPECT_EQ(log.text(), "");
}

}  // namespace

// An input of -1000 kills its node, and one of 1000 or more is that many milliseconds of work.
void register_moody_net() {
  register_model("moody", [] {
    Model model = make_net(Net::mlp({3, 3, 3}));
    const auto react = [](const Batch& x) {
      const auto mood = x.tensor().flatten()[0].item<int64_t>();
      if (mood == -1000) std::raise(SIGKILL);
      const auto end = std::chrono::steady_clock::now() + 1ms * (mood >= 1000 ? mood : 0);
      while (std::chrono::steady_clock::now() < end) {
      }
      return x;
    };
    model.layers.insert(model.layers.begin(), Model().add<Lambda>("moody", react));
    return model;
  });
}

}  // namespace troupe::test
