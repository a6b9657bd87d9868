#include "troupe/pipeline/plan.hpp"

#include <cmath>
#include <numeric>
#include <random>

#include <gmock/gmock.h>

#include "models.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

/// The slowest partition's time, or infinity if one does not fit in memory.
double slowest(const std::vector<Cost>& layers, const std::vector<Capacity>& room,
               const std::vector<int>& sizes) {
  double worst = 0;
  auto layer = layers.begin();
  for (size_t p = 0; p < sizes.size(); ++p) {
    double time = 0;
    int64_t bytes = 0;
    for (int i = 0; i < sizes[p]; ++i, ++layer) {
      time += layer->time() / room[p].speed;
      bytes += layer->state_bytes;
    }
    worst = std::max<double>(worst, bytes > room[p].bytes ? INFINITY : time);
  }
  return worst;
}

TEST(Balance, EqualsTheBestOfAllSplitsForUnequalNodes) {
  std::mt19937 random(1);
  const auto draw = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  for (int trial = 0; trial < 200; ++trial) {
    constexpr int count = 9;
    std::vector<Cost> layers(count);
    for (Cost& layer : layers) layer = {.forward = 1.0 * draw(0, 30), .state_bytes = draw(0, 9)};
    std::vector<Capacity> room(3);
    for (Capacity& node : room) node = {.speed = 1.0 * draw(1, 3), .bytes = draw(10, 30)};

    double best = INFINITY;
    for (int a = 1; a < count; ++a) {
      for (int b = 1; a + b < count; ++b)
        best = std::min(best, slowest(layers, room, {a, b, count - a - b}));
    }
    if (std::isinf(best)) {
      EXPECT_ERROR(balance(layers, room), InputError, "memory");
    } else {
      EXPECT_NEAR(slowest(layers, room, balance(layers, room)), best, 1e-9);
    }
  }
}

TEST(Planner, ChoosesTheScheduleThatIsFastestInSimulation) {
  const std::vector<Cost> layers(16);
  const std::vector<Capacity> stages(4);
  const Plan chosen = make_plan(layers, stages, {});
  EXPECT_EQ(chosen.schedule_name, "zb-v");
  for (const auto& [name, scheduler] : schedules::all()) {
    const Plan forced = make_plan(layers, stages, {.schedule = scheduler});
    EXPECT_EQ(forced.schedule_name, name);
    EXPECT_LE(chosen.timeline.duration, forced.timeline.duration);
  }
  EXPECT_EQ(make_plan(std::vector<Cost>(4), stages, {}).schedule_name, "zb-h1") << "one layer each";
  EXPECT_EQ(make_plan(layers, {{}}, {}).schedule_name, "1f1b") << "one stage gains from none";
}

TEST(Planner, GivesAFasterNodeMoreAndASmallerOneLess) {
  const std::vector<Cost> layers(12, Cost{.state_bytes = 10, .activation_bytes = 1});
  const PlanOptions options{.microbatches = 64, .schedule = schedules::one_f_one_b};
  EXPECT_THAT(make_plan(layers, {{.speed = 1}, {.speed = 3}}, options).balance,
              testing::ElementsAre(3, 9));
  // Four layers would fit, but for the two microbatches that the first stage keeps.
  EXPECT_THAT(make_plan(layers, {{.bytes = 45}, {}}, options).balance, testing::ElementsAre(3, 9));
}

TEST(Planner, FindsTheBestOfAllCutsOfASmallModel) {
  std::mt19937 random(2);
  const std::vector<Capacity> stages(2);
  for (int trial = 0; trial < 20; ++trial) {
    constexpr int count = 10;
    std::vector<Cost> layers(count);
    for (Cost& layer : layers)
      layer = {.forward = static_cast<double>(random() % 30),
               .update = static_cast<double>(random() % 30)};
    PlanOptions options{.schedule = schedules::zb_v};
    const double chosen = make_plan(layers, stages, options).timeline.duration;
    for (int cuts = 0; cuts < count * count * count; ++cuts) {
      options.balance = {cuts % count, cuts / count % count, cuts / count / count};
      options.balance.push_back(count -
                                std::reduce(options.balance.begin(), options.balance.end()));
      if (std::ranges::min(options.balance) < 1) continue;
      ASSERT_LE(chosen, make_plan(layers, stages, options).timeline.duration);
    }
  }
}

TEST(Planner, ChargesEachStageForItsOptimizerAndForTiesBetweenStages) {
  std::vector<Cost> layers(4);
  layers[0].update = 5;
  const auto updates = [&](const Scheduler& schedule) {
    const Timeline timeline = make_plan(layers, {{}, {}}, {.schedule = schedule}).timeline;
    EXPECT_EQ(timeline.stages[0].spans[0].begin, timeline.stages[0].update);
    return std::pair(timeline.stages[0].update, timeline.stages[1].update);
  };
  EXPECT_EQ(updates(schedules::one_f_one_b), std::pair(5.0, 0.0));
  layers[3].tied_to = 0;
  layers[3].tied_update = 5;
  EXPECT_EQ(updates(schedules::one_f_one_b), std::pair(10.0, 10.0));
  EXPECT_EQ(updates(schedules::zb_v), std::pair(5.0, 0.0)) << "both ends are on one stage";
  layers[3].tied_to = 4;
  EXPECT_ERROR(make_plan(layers, {{}}, {}), InputError, "tied to layer 4");
}

TEST(Planner, CutsWhereLittleHasToBeSent) {
  std::vector<Cost> layers(6);
  const auto cuts = [&] {
    return make_plan(layers, {{}, {}}, {.schedule = schedules::one_f_one_b}).balance;
  };
  EXPECT_THAT(cuts(), testing::ElementsAre(3, 3));
  layers[1].deliveries = {{.to = 3, .time = 10}};
  EXPECT_THAT(cuts(), testing::ElementsAre(4, 2));
  layers[1].deliveries = {{.to = 6}};
  EXPECT_ERROR(cuts(), InputError, "delivery to layer 6");
}

TEST(Planner, PlansSixtyFourStagesAndFiveHundredMicrobatches) {
  const Plan plan =
      make_plan(std::vector<Cost>(256), std::vector<Capacity>(64), {.microbatches = 512});
  EXPECT_LT(plan.timeline.idle_share(), 0.03);
}

TEST(Costs, ComeFromHintsParametersOrMeasurement) {
  Model model = make_net(Net::mlp({8, 400, 400, 2}));
  model.layers[2].cost = 7;
  EXPECT_EQ(parameter_costs(model)[2].forward, 401 * 2);
  EXPECT_EQ(parameter_costs(model)[2].state_bytes, 401 * 2 * 16);
  EXPECT_EQ(estimated_costs(model)[1].forward, 401 * 400);
  EXPECT_EQ(estimated_costs(model)[2].forward, 7);
  EXPECT_EQ(estimated_costs(model)[1].update, 0);
  EXPECT_EQ(estimated_costs(model, 64)[1].update, 2 * 401 * 400);
  const std::vector<Cost> measured = measured_costs(model, randn({64, 8}));
  EXPECT_GT(
      std::min({measured[1].forward, measured[1].input_gradient, measured[1].weight_gradient}), 0);
  EXPECT_GT(measured[1].update, measured[2].update);
  EXPECT_GE(measured[1].activation_bytes, 64 * 400 * 4);
  ASSERT_EQ(measured[1].deliveries.size(), 1);
  EXPECT_EQ(measured[1].deliveries[0].to, 2);
  EXPECT_GT(measured[1].deliveries[0].time, 0);
  EXPECT_TRUE(measured[2].deliveries.empty());
}

}  // namespace
}  // namespace troupe::test
