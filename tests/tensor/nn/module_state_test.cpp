// State that reaches beyond one call or one module: observations and tied parameters.

#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "support/expect.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe::test {
namespace {

using Updates = std::vector<std::vector<double>>;

/// Lists the reports of each update.
struct Witness : nn::Module {
  Updates updates;

  void see(double value) { observe(full({}, value).requires_grad_()); }

  void update_buffers(const Tensors& reports) override {
    EXPECT_FALSE(grad_enabled());
    for (const Tensor& report : reports) EXPECT_FALSE(report.requires_grad());
    updates.push_back(stack(reports).to_vector<double>());
  }
};

TEST(Observations, WithoutAScopeEachReportIsAnUpdate) {
  Witness witness;
  witness.see(1);
  witness.see(2);
  EXPECT_EQ(witness.updates, (Updates{{1}, {2}}));
}

TEST(Observations, ApplyGivesEachModuleItsReportsOnceAndInOrder) {
  Witness a;
  Witness b;
  nn::Observations observations;
  const nn::Observations::Scope scope(observations);
  a.see(3);
  b.see(2);
  a.see(1);
  EXPECT_TRUE(a.updates.empty());
  observations.apply();
  observations.apply();
  EXPECT_EQ(a.updates, (Updates{{3, 1}}));
  EXPECT_EQ(b.updates, (Updates{{2}}));
}

TEST(Observations, ClearedReportsNeverArrive) {
  Witness witness;
  nn::Observations observations;
  const nn::Observations::Scope scope(observations);
  witness.see(1);
  observations.clear();
  witness.see(2);
  observations.apply();
  EXPECT_EQ(witness.updates, (Updates{{2}}));
}

TEST(Observations, ScopesNestAndBelongToTheirThread) {
  Witness witness;
  nn::Observations outer;
  nn::Observations inner;
  const nn::Observations::Scope outer_scope(outer);
  {
    const nn::Observations::Scope inner_scope(inner);
    witness.see(1);
    std::jthread([&] { witness.see(2); }).join();
  }
  witness.see(3);
  outer.apply();
  inner.apply();
  EXPECT_EQ(witness.updates, (Updates{{2}, {3}, {1}}));
}

TEST(Tie, GradientsOfBothAddUpInTheLeaderAndOneUpdateMovesBoth) {
  const Tensor leader = ones({2}).requires_grad_();
  const Tensor follower = zeros({2}).requires_grad_();
  nn::tie(leader, follower);
  optim::Optimizer optimizer({leader, follower}, optim::SGD{.lr = 1});
  for (const double expected : {-4, -9}) {
    optimizer.zero_grad();
    sum(2 * leader + 3 * follower).backward();
    EXPECT_FALSE(follower.grad().defined());
    optimizer.step();
    EXPECT_TRUE(same_bits(leader, full({2}, expected)));
    EXPECT_TRUE(same_bits(follower, leader));
  }
}

TEST(Tie, FollowerOfAFrozenLeaderIsFrozen) {
  const Tensor follower = zeros({2}).requires_grad_();
  nn::tie(ones({2}), follower);
  EXPECT_FALSE(follower.requires_grad());
}

TEST(Tie, ParameterTiedToItselfStaysALeaf) {
  const Tensor parameter = ones({}).requires_grad_();
  nn::tie(parameter, parameter);
  (2 * parameter).backward();
  EXPECT_EQ(parameter.grad().item(), 2);
}

TEST(Tie, ShapesMustBeEqual) {
  EXPECT_ERROR(nn::tie(ones({2, 3}), ones({3, 2})), ShapeError, "tie: (2, 3) and (3, 2) differ");
}

struct TiedPair : nn::Module {
  TiedPair() { nn::tie(first.weight, second.weight); }

  nn::Linear& first = add_module<nn::Linear>("first", 2, 2, false);
  nn::Linear& second = add_module<nn::Linear>("second", 2, 2, false);
};

TEST(Tie, OutlastsConvertingFreezingAndNewData) {
  TiedPair pair;
  pair.to(DType::f64);
  pair.first.weight.detach() += 1;
  EXPECT_TRUE(same_bits(pair.second.weight, pair.first.weight));
  sum(pair.second.weight + pair.first.weight).backward();
  EXPECT_TRUE(same_bits(pair.first.weight.grad(), full({2, 2}, 2, DType::f64)));
  pair.first.weight.set_data(eye(2));
  EXPECT_TRUE(same_bits(pair.second.weight, eye(2)));
  pair.first.freeze();
  EXPECT_FALSE(pair.second.weight.requires_grad());
}

TEST(Tie, FollowerIsUpdatedOnceWhetherOrNotItsLeaderHasAnOptimizer) {
  const TiedPair pair;
  pair.first.weight.detach().copy_(0);
  optim::Optimizer of_follower(pair.second.parameters(), optim::SGD{.lr = 1});
  sum(pair.second.weight).backward();
  of_follower.step();
  of_follower.zero_grad();
  optim::Optimizer of_leader(pair.first.parameters(), optim::SGD{.lr = 1});
  sum(pair.second.weight).backward();
  of_follower.step();
  of_leader.step();
  EXPECT_TRUE(same_bits(pair.first.weight, full({2, 2}, -2)));
}

TEST(Tie, WeightsThatDifferForTheTwoAreRefused) {
  TiedPair pair;
  Weights weights = pair.weights();
  pair.load(weights);
  weights["second.weight"] = LazyTensor::of(eye(2));
  EXPECT_ERROR(pair.load(weights), InputError, "'second.weight' differs from 'first.weight'");
}

TEST(ModuleWeights, StayAsTheyWereWhenTheModuleChanges) {
  nn::Linear layer(2, 2);
  const Tensor before = layer.weight.detach().clone();
  const Weights best = layer.weights();
  layer.weight.detach() += 1;
  layer.load(best);
  EXPECT_TRUE(same_bits(layer.weight, before));
}

TEST(ModuleWeights, KeepTheirGradientsWhenConverted) {
  nn::Linear layer(2, 2);
  sum(layer.bias).backward();
  layer.to(DType::f64);
  EXPECT_TRUE(same_bits(layer.bias.grad(), ones({2}, DType::f64)));
}

TEST(ModuleWeights, ListedTwiceAreUpdatedAndClippedOnce) {
  const Tensor w = zeros({}).requires_grad_();
  w.backward();
  EXPECT_EQ(optim::clip_grad_norm({w, w}, 0), 1);
  optim::Optimizer optimizer({w, w}, optim::SGD{.lr = 1});
  optimizer.step();
  EXPECT_EQ(w.item(), -1);
  EXPECT_ERROR(optimizer.add_group({w}, optim::SGD{}), InputError, "in two groups");
}

}  // namespace
}  // namespace troupe::test
