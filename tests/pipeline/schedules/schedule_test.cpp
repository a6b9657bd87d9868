#include "troupe/pipeline/schedule.hpp"

#include "support/expect.hpp"
#include "troupe/pipeline/simulate.hpp"

namespace troupe::test {
namespace {

using enum Action::Kind;

Timeline with_equal_costs(const Schedule& schedule, Recompute recompute = Recompute::never) {
  return simulate(schedule, std::vector(schedule.placement.size(), Cost{.activation_bytes = 1}),
                  recompute);
}

double idle_to_compute(const Schedule& schedule) {
  const Timeline timeline = with_equal_costs(schedule);
  return timeline.duration / timeline.stages[0].busy - 1;
}

TEST(Schedules, AreValidForAnyCounts) {
  for (const auto& [name, scheduler] : schedules::all()) {
    for (int p = 1; p <= 6; ++p) {
      for (int m = 1; m <= 14; ++m)
        EXPECT_NO_THROW(validate(scheduler(p, m), p, m)) << name << ' ' << p << ' ' << m;
    }
  }
}

TEST(Schedules, IdleAsPublished) {
  for (const int p : {1, 2, 3, 4, 8}) {
    for (const int m : {2 * p, 3 * p, 8 * p}) {
      SCOPED_TRACE(fmt::format("{} stages, {} microbatches", p, m));
      const double ratio = (p - 1.0) / m;
      EXPECT_NEAR(idle_to_compute(schedules::gpipe(p, m)), ratio, 1e-12);
      EXPECT_NEAR(idle_to_compute(schedules::one_f_one_b(p, m)), ratio, 1e-12);
      EXPECT_NEAR(idle_to_compute(schedules::zb_h1(p, m)), ratio / 3, 1e-12);
      for (const int v : {2, 3, 4}) {
        EXPECT_NEAR(idle_to_compute(schedules::interleaved(v)(p, m)), ratio / v, 1e-12);
        EXPECT_NEAR(idle_to_compute(schedules::zb_interleaved(v)(p, m)), ratio / v / 3, 1e-12);
      }
      for (const Timeline::Stage& stage : with_equal_costs(schedules::zb_v(p, m)).stages) {
        EXPECT_EQ(stage.spans.back().end - stage.spans.front().begin, stage.busy);
      }
    }
  }
}

TEST(Simulator, CountsMemoryRecomputationAndTransfers) {
  EXPECT_EQ(with_equal_costs(schedules::gpipe(3, 8)).stages[0].peak_bytes, 8);
  EXPECT_EQ(with_equal_costs(schedules::one_f_one_b(3, 8)).stages[0].peak_bytes, 3);
  const Timeline repeated = with_equal_costs(schedules::gpipe(1, 8), Recompute::always);
  EXPECT_EQ(repeated.stages[0].peak_bytes, 1);
  EXPECT_EQ(repeated.duration, 8 * 4);
  EXPECT_EQ(simulate(schedules::gpipe(2, 1), {{}, {}}, Recompute::never, 10).duration, 26);
}

TEST(Simulator, DrawsALinePerStage) {
  EXPECT_EQ(draw(with_equal_costs(schedules::gpipe(2, 2)), 18),
            "stage 0  F0F1......B0__B1__\n"
            "stage 1  ..F0F1B0__B1__....\n");
}

TEST(Validator, ExplainsWhatIsMissingRepeatedOrMisplaced) {
  const auto check = [](const std::vector<Action>& actions) { validate({{0}, {actions}}, 1, 2); };
  const Action f0{forward, 0, 0};
  const Action f1{forward, 0, 1};
  EXPECT_ERROR(check({f0, f1, {backward, 0, 0}, {input_gradient, 0, 1}}), InputError,
               "lacks the weight gradient of microbatch 1 on partition 0");
  EXPECT_ERROR(check({f0, f0}), InputError, "repeats the forward of microbatch 0");
  EXPECT_ERROR(check({{backward, 0, 0}}), InputError,
               "lacks the forward of microbatch 0 on partition 0 before");
  EXPECT_ERROR(check({f0, f1, {backward, 0, 1}}), InputError,
               "lacks the input gradient of microbatch 0");
  EXPECT_ERROR(check({f0, {weight_gradient, 0, 0}}), InputError, "lacks the input gradient");
  EXPECT_ERROR(check({{forward, 1, 0}}), InputError, "no such work");
  EXPECT_ERROR(validate(schedules::gpipe(2, 2), 3, 2), InputError, "2 stages, not 3");
}

TEST(Validator, ExplainsADeadlock) {
  // The first stage wants a gradient back before it has given the second all that that waits for.
  Schedule schedule = schedules::gpipe(2, 2);
  std::swap(schedule.actions[0][1], schedule.actions[0][2]);
  EXPECT_ERROR(
      validate(schedule, 2, 2), InputError,
      "deadlocks: stage 0 cannot start the backward of microbatch 0 on partition 0 without "
      "the input gradient of microbatch 0 on partition 1; stage 1 cannot start the forward");
}

}  // namespace
}  // namespace troupe::test
