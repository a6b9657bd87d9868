#include "troupe/actors/boundary.hpp"

#include "support/expect.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

TEST(Boundary, GradientsCrossAsInOneGraph) {
  const Tensor x = randn({3, 4}).requires_grad_();
  const auto before = [&] { return Tensors{tanh(x).transpose(), exp(x), arange(3)}; };
  const auto after = [](const Tensors& y) { return sum(y[0] * y[2]); };
  const Tensor expected = autograd::grad(after(before()), {x})[0];

  Send send(before());
  Recv recv(send.take_values());
  const Tensors received = recv.take_values();
  EXPECT_TRUE(received[0].is_contiguous());
  after(received).backward();
  EXPECT_FALSE(x.grad().defined()) << "the graphs are separate";

  const Tensors gradients = recv.take_gradients();
  EXPECT_FALSE(gradients[1].defined() || gradients[2].defined());
  send.backward(gradients);
  EXPECT_TRUE(same_bits(x.grad(), expected));
}

TEST(Boundary, SendHasAnEdgeForEachTensorThatNeedsAGradient) {
  const Tensor leaf = ones({2}).requires_grad_();
  const Send send({ones({2}), leaf});
  const std::vector<autograd::Edge>& edges = send.node().next_edges();
  EXPECT_EQ(edges.at(0).node, nullptr);
  EXPECT_TRUE(dynamic_cast<autograd::Accumulator&>(*edges.at(1).node).leaf().is(leaf));
  const NoGrad no_grad;
  EXPECT_FALSE(Send({leaf}).take_values()[0].requires_grad());
}

}  // namespace
}  // namespace troupe::test
