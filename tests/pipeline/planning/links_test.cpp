// Planning for slow links, and telling what has limited a run.

#include <gmock/gmock.h>

#include "troupe/pipeline/plan.hpp"
#include "troupe/pipeline/profile.hpp"

namespace troupe::test {
namespace {

using testing::ElementsAre;
using testing::StartsWith;

/// Equal layers of a second each way, whose outputs have these sizes.
std::vector<Cost> layers_sending(const std::vector<int64_t>& bytes) {
  std::vector<Cost> layers(bytes.size() + 1, {.forward = 1, .input_gradient = 1});
  for (int i = 0; i < std::ssize(bytes); ++i)
    layers[i].deliveries = {{.to = i + 1, .bytes = bytes[i]}};
  return layers;
}

TEST(Links, ASlowOneMovesTheCutToWhereLittleCrossesIt) {
  const std::vector<Cost> layers = layers_sending({900, 1, 900, 900, 900});
  const PlanOptions options{.microbatches = 8, .schedule = schedules::find("gpipe")};
  EXPECT_THAT(make_plan(layers, std::vector<Capacity>(2), options).balance, ElementsAre(3, 3));
  const std::vector<Capacity> slow(2, {.link = {.bandwidth = 100}});
  EXPECT_THAT(make_plan(layers, slow, options).balance, ElementsAre(2, 4));
}

TEST(Links, ASlowOneGetsAScheduleThatHidesItsLatency) {
  const std::vector<Cost> layers = layers_sending(std::vector<int64_t>(7, 1));
  const std::vector<Capacity> far(2, {.link = {.latency = 6}});
  const Plan blind = make_plan(layers, std::vector<Capacity>(2), {.microbatches = 16});
  const PlanOptions as_blind{
      .microbatches = 16, .schedule = blind.schedule, .balance = blind.balance};
  EXPECT_LT(make_plan(layers, far, {.microbatches = 16}).timeline.duration,
            0.9 * make_plan(layers, far, as_blind).timeline.duration);
}

TEST(Bottleneck, NamesTheProcessorsASlowStageALinkOrTheSchedule) {
  const auto limit = [](double first, double second, double in_transit) {
    const Activity transfer{
        .kind = Activity::Kind::activations, .end = in_transit, .from_stage = 0};
    Bottleneck bottleneck;
    bottleneck.add({{.node = "a", .end = 1, .busy = first},
                    {.node = "b", .end = 1, .busy = second, .activities = {transfer, transfer}}});
    return bottleneck.describe();
  };
  EXPECT_EQ(limit(0.9, 0.95, 0.9), "computing: every stage is at least 90% busy");
  EXPECT_THAT(limit(0.3, 0.95, 0), StartsWith("stage 1, on b: it is 95% busy"));
  EXPECT_EQ(limit(0.3, 0.3, 0.7), "the link from a to b: it is in use 70% of the time");
  EXPECT_THAT(limit(0.5, 0.5, 0.1), StartsWith("waiting: no stage is over 50% busy"));
}

}  // namespace
}  // namespace troupe::test
