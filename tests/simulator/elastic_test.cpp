// What a failure, a join and a move may cost.

#include <gmock/gmock.h>

#include "scenario.hpp"

namespace troupe::simulator {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

/// Runs the job once for each of many seeds, with `fault` at a random moment after step 5.
void at_any_moment(const Setup& setup, const std::function<void(Simulation&)>& fault,
                   const std::function<void(const Simulation&)>& expect) {
  for (uint64_t seed = 1; seed <= 100; ++seed) {
    SCOPED_TRACE(seed);
    Simulation sim(seed, setup);
    bool has_struck = false;
    at_step(sim, 5, [&] {
      if (std::exchange(has_struck, true)) return;
      sim.world.after(sim.world.dice.spread(1e-5, 2 * setup.pass_seconds), [&] { fault(sim); });
    });
    sim.run();
    SCOPED_TRACE(sim.story());
    expect(sim);
  }
}

void kill_any_node(Simulation& sim) {
  sim.nodes.kill(sim.world.dice.below(sim.setup.nodes), false);
}

TEST(Elastic, ADeadNodeCostsAtMostOneStepAndNoDisk) {
  for (const bool is_local : {false, true}) {
    at_any_moment({.is_local = is_local, .has_source = true, .pass_seconds = 1}, kill_any_node,
                  [](const Simulation& sim) {
                    EXPECT_LE(sim.log.replayed_steps, 1);
                    EXPECT_EQ(sim.log.checkpoints_opened, 0);
                  });
  }
}

TEST(Elastic, ReplicasStandInForEachOtherAndNeedNoBackups) {
  const simulator::Setup setup{.replicas = 2, .checkpoint_every = 100, .pass_seconds = 1};
  at_any_moment(setup, kill_any_node,
                [](const Simulation& sim) { EXPECT_EQ(sim.log.replayed_steps, 0); });
  Simulation calm(1, setup);
  calm.run();
  EXPECT_EQ(calm.nodes.stores.tensors_sent, 0);
}

TEST(Elastic, BackupsAreRarerWhereTheyCostMore) {
  const auto tensors_sent = [](double pass_seconds) {
    Simulation sim(1, {.steps = 100, .pass_seconds = pass_seconds, .latency = 1e-4});
    sim.run();
    return sim.nodes.stores.tensors_sent;
  };
  constexpr int trained = 5;
  EXPECT_EQ(tensors_sent(1), 100 * trained);
  EXPECT_THAT(tensors_sent(0.005),
              testing::AllOf(testing::Gt(5 * trained), testing::Lt(30 * trained)));
}

TEST(Elastic, AKilledDriverLosesNothingEvenWithItsCommitHalfSent) {
  const simulator::Setup setup{.checkpoint_every = 100, .recovery = {.backup_bytes = 0}};
  const auto expect = [](const Simulation& sim) {
    EXPECT_EQ(sim.log.starts, 2);
    EXPECT_EQ(sim.log.lost_steps + sim.log.replayed_steps, 0);
  };
  at_any_moment(setup, [](Simulation& sim) { sim.kill_driver(false); }, expect);

  Simulation sim(1, setup);
  bool has_struck = false;
  at_step(sim, 5, [&] {
    if (std::exchange(has_struck, true)) return;
    for (const int node : {0, 1, 2}) sim.world.cut(sim.driver_machine(), node, 1);
    sim.world.after(1, [&] { sim.kill_driver(true); });
    sim.world.after(12, [&] {
      for (const int node : {0, 1, 2}) sim.world.cut(sim.driver_machine(), node, -1);
    });
  });
  sim.run();
  expect(sim);
}

TEST(Elastic, AJobMovesToWhollyNewNodesWithoutTheDisk) {
  const auto replace = [](Simulation& sim) {
    for (int node = 0; node < 5; ++node) sim.set_listed(node, node >= 2);
  };
  at_any_moment(
      {.nodes = 5, .unlisted = 3, .has_source = true, .checkpoint_every = 100, .pass_seconds = 1},
      replace, [](const Simulation& sim) {
        EXPECT_THAT(sim.log.layouts, ElementsAre(ElementsAre(0, 1), ElementsAre(2, 3, 4)));
        EXPECT_EQ(sim.log.replayed_steps + sim.log.checkpoints_opened, 0);
        EXPECT_EQ(times_of(sim, Kind::join).size(), 3);
        EXPECT_EQ(sim.log.weights_read, 6) << "each frozen weight once, at the start";
      });
}

TEST(Elastic, ANewNodeTakesTheLayersOfTheOneThatItReplacesAndNoOthersMove) {
  Simulation sim(
      1, {.nodes = 5, .unlisted = 1, .layers_per_node = 3, .recovery = {.backup_bytes = 0}});
  at_step(sim, 4, [&] {
    sim.set_listed(1, false);
    sim.set_listed(4, true);
  });
  sim.run();
  EXPECT_THAT(sim.log.layouts.back(), ElementsAre(0, 4, 2, 3));
  EXPECT_THAT(sim.nodes.stores.tensors_sent, testing::AllOf(testing::Gt(0), testing::Le(4)));
}

TEST(Elastic, TheLastNodesSaveTheStateBeforeTheyLeave) {
  for (const bool has_folder : {true, false}) {
    const auto leave_for_a_while = [](Simulation& sim) {
      for (int node = 0; node < 2; ++node) {
        sim.world.after(node * sim.world.dice.spread(1e-3, 2),
                        [&sim, node] { sim.nodes.terminate(node); });
        sim.world.after(60, [&sim, node] { sim.nodes.start(node); });
      }
    };
    at_any_moment(
        {.nodes = 2, .has_folder = has_folder, .checkpoint_every = 100, .pass_seconds = 1},
        leave_for_a_while, [](const Simulation& sim) {
          EXPECT_EQ(sim.log.replayed_steps, 0);
          EXPECT_THAT(times_of(sim, Kind::loss), IsEmpty());
          EXPECT_GT(sim.world.now(), 60);
        });
  }
}

TEST(Elastic, LayersMoveOffASlowNodeAndBackOnceEach) {
  Simulation sim(1, {.nodes = 2, .layers_per_node = 8, .steps = 90, .pass_seconds = 1});
  sim.on_step = [&](int64_t step) { sim.nodes[1].slowness = step >= 20 && step < 50 ? 3 : 1; };
  sim.run();
  const std::vector<double> moves = times_of(sim, Kind::move);
  ASSERT_FALSE(moves.empty());
  EXPECT_LE(moves.size(), 2);
  EXPECT_THAT(
      sim.log.events,
      testing::Contains(testing::Pair(
          testing::_, testing::Field(&PipeEvent::text, testing::HasSubstr("node 1, has 33%")))));
  EXPECT_EQ(sim.log.replayed_steps, 0);
}

TEST(Elastic, StepsThatAreTooShortToTimeMoveNoLayers) {
  Simulation sim(1, {.nodes = 2, .layers_per_node = 8, .steps = 600, .pass_seconds = 0.01});
  sim.nodes[1].slowness = 3;
  sim.run();
  EXPECT_THAT(times_of(sim, Kind::move), IsEmpty());
}

TEST(Elastic, TheDriverSendsAFrozenWeightOnceForAllReplicasAndNotToASecondJob) {
  Simulation sim(1, {.nodes = 12, .replicas = 6, .has_source = true, .has_folder = false});
  at_step(sim, 3, [&] {
    if (sim.log.starts == 1) sim.kill_driver(false);
  });
  sim.run();
  EXPECT_EQ(sim.log.starts, 2);
  EXPECT_EQ(sim.log.weights_read, 3);
}

TEST(Elastic, NodesThatShareTheFolderWriteTheirOwnShards) {
  const auto chunks = [](int sharers) {
    Simulation sim(1, {.sharers = sharers});
    sim.run();
    return sim.log.chunks;
  };
  EXPECT_EQ(chunks(4), 0);
  EXPECT_THAT(chunks(2), testing::AllOf(testing::Gt(0), testing::Lt(chunks(0))));
}

TEST(Scale, TheDriversTrafficGrowsOnlyWithTheNodes) {
  std::vector<double> bytes_per_node;
  for (const auto& [nodes, replicas] : {std::pair(4, 1), {16, 1}, {64, 2}, {1024, 32}}) {
    Simulation sim(1, {.nodes = nodes,
                       .replicas = replicas,
                       .steps = 8,
                       .has_folder = false,
                       .counts_traffic = true});
    std::vector<decltype(sim.log)> logs;
    sim.on_step = [&](int64_t step) {
      if (step == 1 || step == 7) logs.push_back(sim.log);
    };
    sim.run();
    const auto per_step = [&](auto total) {
      return static_cast<double>(logs[1].*total - logs[0].*total) / 6;
    };
    using Log = decltype(sim.log);
    fmt::print(
        "{:5} nodes: {:.0f} messages, {:.0f} KiB and {:.2f} ms a step; {:.1f} MiB and {:.2f} s to "
        "start\n",
        nodes, per_step(&Log::messages), per_step(&Log::bytes) / 1024,
        1e3 * per_step(&Log::driver_seconds), static_cast<double>(logs[0].bytes) / (1 << 20),
        logs[0].driver_seconds);
    bytes_per_node.push_back(per_step(&Log::bytes) / nodes);
  }
  EXPECT_THAT(bytes_per_node, testing::Each(testing::Le(1.5 * bytes_per_node.front())));
}

}  // namespace
}  // namespace troupe::simulator
