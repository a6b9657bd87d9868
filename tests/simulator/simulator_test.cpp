// TROUPE_TEST_SEED is the first history's seed, and TROUPE_HISTORIES their number.

#include <gmock/gmock.h>

#include "history.hpp"
#include "scenario.hpp"

namespace troupe::simulator {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

uint64_t from_environment(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

void run_histories(uint64_t count, Coverage& coverage) {
  const uint64_t first = from_environment("TROUPE_TEST_SEED", 1);
  int failures = 0;
  for (uint64_t seed = first; seed < first + count; ++seed) try {
      run_history(seed, coverage);
    } catch (const Violation& violation) {
      ADD_FAILURE() << "TROUPE_TEST_SEED=" << seed
                    << " TROUPE_HISTORIES=1 replays this: " << violation.what();
      if (++failures == 5) return;
    }
}

TEST(Histories, ThousandsKeepEveryPromise) {
  const uint64_t count = from_environment("TROUPE_HISTORIES", 2000);
  Coverage coverage;
  run_histories(count, coverage);
  if (count < 2000 || HasFailure()) return;
  EXPECT_THAT(coverage.by_kind, Each(testing::Gt(100)));
  EXPECT_THAT(std::span(coverage.by_state).first(driver_states - 1), Each(testing::Gt(10)));
  EXPECT_GT(coverage.most_nodes, 48);
  EXPECT_GT(coverage.attachments, 50);
  EXPECT_GT(coverage.moves, 500);
}

TEST(Histories, ASeedReplaysExactly) {
  Coverage coverage;
  std::set<int64_t> digests;
  for (uint64_t seed = 1; seed <= 20; ++seed) {
    const int64_t digest = run_history(seed, coverage);
    EXPECT_EQ(run_history(seed, coverage), digest) << seed;
    digests.insert(digest);
  }
  EXPECT_EQ(digests.size(), 20);
}

TEST(Driver, ANodeThatIsCutFromItsPeersIsLeftOutInOneRecovery) {
  for (int victim = 0; victim < 4; ++victim) {
    Simulation sim(1, {.steps = 40, .pass_seconds = 5});
    at_step(sim, 4, [&] {
      for (int peer = 0; peer < 4; ++peer) cut_both_ways(sim, victim, peer);
    });
    sim.run();
    ASSERT_EQ(sim.log.layouts.size(), 2);
    EXPECT_THAT(sim.log.layouts[1], testing::AllOf(testing::SizeIs(3), Each(testing::Ne(victim))));
  }
}

TEST(Driver, TheLargestGroupThatReachesItselfGoesOn) {
  Simulation sim(1, {.nodes = 7});
  at_step(sim, 4, [&] {
    for (const auto& [a, b] : {std::pair(0, 2),
                               {0, 3},
                               {1, 2},
                               {1, 3},
                               {1, 5},
                               {1, 6},
                               {4, 5},
                               {4, 6},
                               {4, 2},
                               {4, 3}}) {
      cut_both_ways(sim, a, b);
    }
  });
  sim.run();
  EXPECT_THAT(sim.log.layouts.back(), ElementsAre(2, 3, 5, 6));
}

TEST(Driver, ALinkThatIsMendedIsUsedAgain) {
  Simulation sim(1, {.nodes = 3, .steps = 60, .pass_seconds = 3});
  at_step(sim, 4, [&] {
    sim.world.cut(0, 1, 1);
    sim.world.after(60, [&] { sim.world.cut(0, 1, -1); });
  });
  sim.run();
  EXPECT_THAT(sim.log.layouts,
              ElementsAre(testing::SizeIs(3), testing::SizeIs(2), testing::SizeIs(3)));
}

TEST(Driver, WaitsOutAnOutageAndSaysSo) {
  const auto outage = [](Simulation& sim, double seconds) {
    at_step(sim, 4, [&sim, seconds] {
      for (int node = 0; node < 4; ++node) {
        cut_both_ways(sim, node, sim.driver_machine());
        sim.world.after(seconds,
                        [&sim, node] { cut_both_ways(sim, node, sim.driver_machine(), -1); });
      }
    });
    sim.run();
  };
  Simulation brief(1, {});
  outage(brief, 600);
  EXPECT_EQ(brief.log.starts, 1);
  EXPECT_EQ(times_of(brief, Kind::warning).size(), 1);

  Simulation endless(1, {});
  EXPECT_THAT(
      [&] { outage(endless, 3600); },
      testing::ThrowsMessage<Violation>(HasSubstr("no node is left; the run can be resumed")));
  EXPECT_NEAR(endless.world.now(), 1810, 5);
}

TEST(Driver, StopsIfEveryCheckpointKillsANode) {
  Simulation sim(1, {.nodes = 1, .is_local = true, .steps = 45, .checkpoint_every = 5});
  sim.nodes.on_capture = [&](int node) {
    sim.world.after(0, [&, node] { sim.nodes.kill(node, false); });
  };
  EXPECT_THAT([&] { sim.run(); },
              testing::ThrowsMessage<Violation>(HasSubstr("5 recoveries have not")));
  EXPECT_EQ(times_of(sim, Kind::rollback).size(), 5);
}

TEST(Driver, PreemptionLosesNoStep) {
  for (uint64_t seed = 1; seed <= 20; ++seed) {
    Simulation sim(seed, {.checkpoint_every = 0});
    at_step(sim, 5, [&] {
      for (int node = 0; node < 4; ++node) {
        sim.nodes.terminate(node);
        sim.world.after(20, [&, node] { sim.nodes.start(node); });
      }
      sim.world.after(sim.world.dice.spread(1e-3, 0.3), [&] { sim.signal_driver(); });
    });
    sim.run();
    EXPECT_THAT(sim.log.errors, testing::Contains(HasSubstr("stopped by signal 15"))) << seed;
    EXPECT_EQ(sim.log.lost_steps + sim.log.replayed_steps, 0) << seed;
  }
}

TEST(Driver, MovesOffANodeThatIsShuttingDownWithoutARollback) {
  for (const bool has_folder : {true, false}) {
    Simulation sim(1, {.has_folder = has_folder});
    at_step(sim, 4, [&] { sim.nodes.terminate(1); });
    sim.run();
    EXPECT_THAT(sim.log.layouts.back(), ElementsAre(0, 2, 3));
    EXPECT_EQ(sim.log.replayed_steps, 0);
    EXPECT_THAT(times_of(sim, Kind::loss), testing::IsEmpty());
  }
}

TEST(Driver, OneSlowCheckpointDoesNotSetTheCadenceButTwoDo) {
  for (const int slow_ones : {1, 2}) {
    Simulation sim(1, {.steps = 100, .checkpoint_every = 0, .pass_seconds = 1});
    int captures = 0;
    sim.nodes.on_capture = [&](int node) {
      if (node != 0 || ++captures > slow_ones) return;
      sim.world.freeze(sim.driver_machine(), 1);
      sim.world.after(8, [&] { sim.world.freeze(sim.driver_machine(), -1); });
    };
    sim.run();
    const std::vector<double> times = times_of(sim, Kind::checkpoint);
    ASSERT_GT(times.size(), slow_ones);
    EXPECT_EQ(times[slow_ones] - times[slow_ones - 1] < 15, slow_ones == 1);
  }
}

TEST(Driver, ANodeThatKeepsBeingLostWaitsLongerEachTimeUnlessItIsNeeded) {
  for (const int nodes : {2, 1}) {
    Simulation sim(1, {.nodes = nodes, .steps = 400, .pass_seconds = 1});
    size_t struck = 0;
    sim.on_step = [&](int64_t) {
      if (struck == 4 || sim.log.layouts.size() != 1 + struck * nodes) return;
      ++struck;
      sim.world.freeze(0, 1);
      sim.world.after(11, [&] { sim.world.freeze(0, -1); });
    };
    sim.run();
    const std::vector<double> losses = times_of(sim, Kind::loss);
    const std::vector<double> returns = times_of(sim, Kind::reunion);
    ASSERT_EQ(returns.size(), 4);
    for (int i = 0; i < 4; ++i) {
      EXPECT_NEAR(returns[i] - losses.at(i), nodes == 1 ? 0 : 10 * ((1 << i) - 1), 10) << i;
    }
  }
}

TEST(Journal, ADroppedForwardPassIsNoGradient) {
  pipeline::Journal journal;
  journal.add(pipeline::DropForward{1});
  journal.add(pipeline::LoadState{});
  journal.add(pipeline::RunBatch{{.training = true}});
  EXPECT_EQ(journal.mark(true), 2);
  journal.add(pipeline::LoadState{});
  EXPECT_EQ(journal.mark(true), std::nullopt);
}

TEST(Journal, StaysFlatUnderFit) {
  pipeline::Journal journal;
  pipeline::RunBatch step = pipeline::RunBatch::train_step({}, {});
  for (int64_t i = 1; i <= 1000; ++i) {
    step.fit = {i, pipeline::RateCurve{1, 0, 10, 1000}};
    journal.add(step);
  }
  EXPECT_EQ(journal.end(), 1);
  EXPECT_EQ(std::get<pipeline::FitSteps>(journal.at(0)).last, 1000);
}

}  // namespace
}  // namespace troupe::simulator
