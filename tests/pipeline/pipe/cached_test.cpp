// `Pipe::predict_cached`, on layers that each add up all that they have been given.

#include <thread>

#include "models.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

class RunningSum final : public BatchLayer {
 public:
  Batch forward(const Batch& input) override { return input.tensor() * gain_; }
  Batch forward_cached(const Batch& input, std::any& cache) override {
    if (input.tensor().item() < 0) throw Error("a negative term");
    auto& sum =
        cache.has_value() ? std::any_cast<Tensor&>(cache) : cache.emplace<Tensor>(zeros({1}));
    return sum = sum + input.tensor();
  }

 private:
  Tensor gain_ = add_parameter("gain", {1}, nn::init::constant(1));
};

[[maybe_unused]] const bool has_running_sums = (register_model("running sums",
                                                               [] {
                                                                 Model model;
                                                                 model.add<RunningSum>("first");
                                                                 model.add<RunningSum>("second");
                                                                 return model;
                                                               }),
                                                true);

class CachedPasses : public testing::Test {
 protected:
  /// The oldest pass's result, or -1 if the session has ended.
  double after(const std::vector<double>& terms) {
    std::vector<Batch> inputs;
    inputs.reserve(terms.size());
    for (const double term : terms) inputs.emplace_back(full({1}, term));
    const std::optional<Batch> output = pipe.predict_cached(inputs, session);
    EXPECT_EQ(output.has_value(), session != 0);
    return output ? output->tensor().item() : -1;
  }

  Cluster cluster{{.stages = 2, .in_process = true}};
  Pipe pipe{cluster, "running sums", {.loss = "mse", .schedule = schedules::gpipe}};
  uint64_t session = 0;
};

TEST_F(CachedPasses, OverlapAndComeBackInOrder) {
  EXPECT_EQ(after({1, 2, 3}), 1);
  EXPECT_EQ(pipe.weights().at("first.gain").read().item(), 1);
  EXPECT_EQ(after({}), 1 + 3);
  EXPECT_EQ(after({4}), 1 + 3 + 6);
  EXPECT_EQ(after({}), 1 + 3 + 6 + 10);
  EXPECT_ERROR(after({}), InputError, "no pass is under way");
}

TEST_F(CachedPasses, AStepOrAnotherSessionEndsTheSession) {
  after({1, 2});
  EXPECT_TRUE(pipe.train_step(ones({1}), zeros({1})).applied);
  EXPECT_EQ(after({3}), -1);
  EXPECT_EQ(after({5, 1}), 5);

  const uint64_t earlier = std::exchange(session, 0);
  EXPECT_EQ(after({7}), 7);
  session = earlier;
  EXPECT_EQ(after({1}), -1);
}

// The failure may come before the first result, or while no call is under way.
TEST_F(CachedPasses, AFailedPassIsReportedOnceAndThePipeGoesOn) {
  for (const int pause : {0, 100}) {
    EXPECT_ERROR(
        (after({1, -1}), std::this_thread::sleep_for(std::chrono::milliseconds(pause)), after({})),
        StageError, "a negative term");
    EXPECT_EQ(after({2}), 2);
  }
}

}  // namespace
}  // namespace troupe::test
