#include "troupe/tensor/row_gradient.hpp"

#include <gtest/gtest.h>

#include "support/expect.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe::test {
namespace {

/// Two tables with the same values, of which one keeps its gradient as rows.
class RowGradients : public testing::Test {
 protected:
  void SetUp() override {
    manual_seed(1);
    plain = randn({100, 19}).requires_grad_();
    kept = plain.detach().clone().requires_grad_();
    keep_row_gradient(kept);
  }

  /// Ids repeat, within a call and between calls.
  void look_up(int64_t count) const {
    const Tensor ids = 9 * randint(0, 7, {count});
    const Tensor grad = randn({count, 19});
    for (const Tensor& table : {plain, kept}) embedding(ids, table).backward(grad);
  }

  Tensor plain, kept;
};

TEST_F(RowGradients, HaveTheBitsOfTheMatrix) {
  for (int i = 0; i < 3; ++i) {
    look_up(8);
    const RowGradient rows = row_gradient(kept).value_or(RowGradient{});
    EXPECT_LE(rows.rows.numel(), 7);
    EXPECT_TRUE(same_bits(rows.whole(kept), plain.grad()));
    EXPECT_TRUE(same_bits(squared_gradient_norm(kept), optim::sum_of_squares(plain.grad())));
  }
  EXPECT_FALSE(row_gradient(plain));
  EXPECT_TRUE(same_bits(kept.grad(), plain.grad()));
}

TEST_F(RowGradients, BecomeAMatrixWhenTheyAreManyOrMeetAnotherKind) {
  look_up(20);
  look_up(20);
  EXPECT_FALSE(row_gradient(kept));
  EXPECT_TRUE(same_bits(kept.grad(), plain.grad()));

  for (const Tensor& table : {plain, kept}) table.set_grad({});
  look_up(5);
  for (const Tensor& table : {plain, kept}) sum(square(table)).backward();
  look_up(5);
  EXPECT_FALSE(row_gradient(kept));
  EXPECT_TRUE(same_bits(kept.grad(), plain.grad()));
}

TEST_F(RowGradients, GiveEveryOptimizerTheSameUpdate) {
  optim::Optimizer adamw({plain, kept}, optim::AdamW{.lr = 0.1});
  optim::Optimizer sgd({plain, kept}, optim::SGD{.lr = 0.1, .momentum = 0.9});
  for (optim::Optimizer* optimizer : {&adamw, &adamw, &sgd, &adamw}) {
    look_up(4);
    optimizer->step(0.5);
    EXPECT_EQ(row_gradient(kept).has_value(), optimizer == &adamw);
    optimizer->zero_grad();
    EXPECT_FALSE(squared_gradient_norm(kept).defined());
    EXPECT_TRUE(same_bits(kept, plain));
  }
}

}  // namespace
}  // namespace troupe::test
