#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "support/expect.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

using autograd::Gradients;
using autograd::Needs;
using autograd::record;
using autograd::Saved;

Tensor leaf(std::initializer_list<float> values) { return tensor(values).requires_grad_(); }

TEST(Autograd, GradientsAddUpOverPathsAndPasses) {
  const Tensor x = leaf({3});
  const Tensor y = x * x;
  (y * x + y + x).backward();
  EXPECT_EQ(x.grad().item(), 34);
  (2 * x).backward();
  EXPECT_EQ(x.grad().item(), 36);
  EXPECT_FALSE(y.grad().defined());
}

TEST(Autograd, LeavesShareNoMemoryWithTheGradientTheyWereGiven) {
  const Tensor a = leaf({0, 0});
  const Tensor b = leaf({0, 0});
  const Tensor given = ones({2});
  (a + b).backward(given);
  a.backward(given);
  EXPECT_TRUE(same_bits(a.grad(), full({2}, 2)));
  EXPECT_TRUE(same_bits(b.grad(), ones({2})));
  EXPECT_TRUE(same_bits(given, ones({2})));
}

TEST(Autograd, GradientHasItsLeafsType) {
  const Tensor x = ones({1}, DType::bf16).requires_grad_();
  (x * tensor({3.0})).backward();
  EXPECT_TRUE(same_bits(x.grad(), full({1}, 3, DType::bf16)));
}

TEST(Autograd, DetachAndIntegersCutTheGraph) {
  const Tensor x = leaf({3});
  (x * x.detach() + x.to(DType::i64) + (x > 0)).backward();
  EXPECT_EQ(x.grad().item(), 3);
}

// PyTorch is no guide here: it gives 0 if the bounds are numbers, and 1/2 if they are tensors.
TEST(Autograd, ClampPassesTheGradientAtItsBounds) {
  const Tensor x = leaf({-1, 0, 1, 2});
  sum(clamp(x, 0, 1)).backward();
  EXPECT_TRUE(same_bits(x.grad(), tensor({0.F, 1.F, 1.F, 0.F})));
}

TEST(Autograd, NoGradHoldsForItsScopeAndThreadOnly) {
  const Tensor x = leaf({1});
  {
    const NoGrad no_grad;
    EXPECT_FALSE(exp(x).requires_grad());
    std::jthread([&] { EXPECT_TRUE(exp(x).requires_grad()); }).join();
    {
      const GradMode again(true);
      EXPECT_TRUE(exp(x).requires_grad());
    }
    EXPECT_FALSE(grad_enabled());
  }
  EXPECT_TRUE(exp(x).requires_grad());
}

TEST(Autograd, GradReturnsGradientsWithoutStoringThem) {
  const Tensor x = leaf({1, 2});
  const Tensor weight = ones({1, 2}).requires_grad_();
  const Tensor unused = leaf({1});
  const Tensors grads = autograd::grad(linear(x, weight) + linear(x, weight), {weight, unused});
  EXPECT_TRUE(same_bits(grads[0], tensor({2.F, 4.F}, {1, 2})));
  EXPECT_FALSE(grads[1].defined());
  EXPECT_FALSE(weight.grad().defined());
  EXPECT_FALSE(x.grad().defined());
}

TEST(Autograd, BackwardStartsFromSeveralRootsAndSkipsTheEmptyOnes) {
  const Tensor x = leaf({3});
  const Tensor inner = square(x);
  const std::vector roots{autograd::gradient_edge(inner), autograd::gradient_edge(inner * 10),
                          autograd::gradient_edge(exp(x)), autograd::Edge{}};
  autograd::backward(roots, {ones({1}), ones({1}), Tensor(), ones({1})});
  EXPECT_EQ(x.grad().item(), 66);
}

TEST(Autograd, SecondBackwardNeedsRetainGraph) {
  const Tensor x = leaf({3});
  const Tensor y = square(x);
  y.backward({}, true);
  y.backward();
  EXPECT_EQ(x.grad().item(), 12);
  EXPECT_ERROR(y.backward(), Error, "freed what square saved; give that pass retain_graph");
}

TEST(Autograd, SavedTensorChangedInPlaceIsRefused) {
  const std::vector<std::function<Tensor(const Tensor&)>> operations{
      [](const Tensor& x) { return x * x; },
      [](const Tensor& x) { return max(x); },
      [](const Tensor& x) { return norm(x); },
      [](const Tensor& x) { return matmul(x, x); },
      [](const Tensor& x) { return linear(ones({2}).requires_grad_(), x[0][0]); },
      [](const Tensor& x) { return linear(x, ones({2, 2}).requires_grad_()); },
      [](const Tensor& x) { return layer_norm(x); },
      [](const Tensor& x) { return attention(x, x, x); },
      [](const Tensor& x) { return cross_entropy(x, zeros({1, 1, 2}, DType::i64)); },
  };
  for (size_t i = 0; i < operations.size(); ++i) {
    const Tensor x = ones({1, 1, 2, 2}).requires_grad_();
    const Tensor loss = sum(operations[i](x));
    x.detach().flatten()[3] += 1;
    EXPECT_ERROR(loss.backward(), Error, "changed in place after it was saved")
        << "operation " << i;
  }
}

TEST(Autograd, SavedResultOrIndexChangedInPlaceIsRefused) {
  const Tensor y = softmax(leaf({1, 2}));
  y.detach() *= 2;
  EXPECT_ERROR(sum(y).backward(), Error, "f32(2) was changed in place");

  const Tensor ids = arange(2);
  const Tensor rows = embedding(ids, ones({2, 3}).requires_grad_());
  ids.copy_(0);
  EXPECT_ERROR(sum(rows).backward(), Error, "changed in place");
}

TEST(Autograd, TensorThatNoGradientReadsMayChange) {
  const Tensor x = leaf({3});
  const Tensor y = x * tensor({2.F}) + x;
  x.detach() += 1;
  y.backward();
  EXPECT_EQ(x.grad().item(), 3);
}

TEST(Autograd, RefusedChangeLeavesSavedTensorsValid) {
  const Tensor x = leaf({3});
  const Tensor y = square(x);
  EXPECT_ERROR(x.detach() += ones({2}), ShapeError, "does not broadcast");
  y.backward();
  EXPECT_EQ(x.grad().item(), 6);
}

TEST(Autograd, BackwardFreesWhatWasSaved) {
  Tensor hidden = leaf({1, 2}) + 1;
  const std::weak_ptr<Storage> memory = hidden.storage();
  const Tensor loss = sum(exp(std::exchange(hidden, {})));
  EXPECT_FALSE(memory.expired());
  loss.backward();
  EXPECT_TRUE(memory.expired());
}

TEST(Autograd, GraphHoldsNoCycles) {
  const int64_t before = memory_stats().in_use;
  {
    const Tensor x = ones({1, 1, 2, 2}).requires_grad_();
    norm(log_softmax(softmax(attention(x, x, x)))).backward({}, true);
  }
  EXPECT_EQ(memory_stats().in_use, before);
}

constexpr int chain_length = 200'000;

TEST(Autograd, LongChainRunsWithoutRecursion) {
  const Tensor x = leaf({1});
  Tensor y = x;
  for (int i = 0; i < chain_length; ++i) y = y + x;
  y.backward();
  EXPECT_EQ(x.grad().item(), chain_length + 1);
}

TEST(Autograd, LongChainIsDestroyedWithoutRecursion) {
  Tensor y = leaf({1});
  const std::weak_ptr<Storage> first = y.storage();
  for (int i = 0; i < chain_length; ++i) {
    // Both edges, and the function too, hold the previous node.
    y = record("link", {y, y}, y, [y](const Tensor&, Needs) -> Gradients { return {y, y}; });
  }
  y = {};
  EXPECT_TRUE(first.expired());
}

TEST(Autograd, MisuseIsExplained) {
  const Tensor x = leaf({1, 2});
  EXPECT_ERROR(ones({}).backward(), Error, "depends on nothing that needs a gradient");
  EXPECT_ERROR(x.backward(), ShapeError, "(2) is not one element; pass its gradient");
  EXPECT_ERROR(x.backward(ones({3})), ShapeError, "the gradient (3) does not fit the tensor (2)");
  EXPECT_ERROR(exp(x).requires_grad_(), Error, "exp made this tensor, so it is no leaf");
  EXPECT_ERROR(arange(2).requires_grad_(), TypeError, "i64 is not floating point");
  EXPECT_ERROR(x.set_grad(ones({3})), ShapeError, "f32(3) is no gradient for f32(2)");
  EXPECT_ERROR(autograd::grad(sum(x), {exp(x)}), Error, "is not a leaf");
}

/// Gives a + b, a * b and a < b, and notes which gradients arrived and which were asked for.
struct SumAndProduct {
  std::vector<bool> arrived;
  std::vector<bool> asked;

  Tensors operator()(const Tensor& a, const Tensor& b) {
    const Tensors outputs{a.detach() + b.detach(), a.detach() * b.detach(), a < b};
    const auto backward = [this, a = Saved(a), b = Saved(b)](const Tensors& grads, Needs needs) {
      for (const Tensor& grad : grads) arrived.push_back(grad.defined());
      asked = {needs[0], needs[1]};
      const Tensor of_sum = grads[0].defined() ? grads[0] : zeros_like(*a);
      return Gradients{of_sum + grads[1] * *b, of_sum + grads[1] * *a};
    };
    return record("sum_and_product", {a, b}, outputs, backward);
  }
};

TEST(CustomFunction, RunsOnceWithTheGradientsOfAllItsOutputs) {
  const Tensor a = leaf({2});
  const Tensor b = leaf({3});
  SumAndProduct function;
  const Tensors outputs = function(a, b);
  (10 * outputs[0] + outputs[1]).backward();
  EXPECT_EQ(a.grad().item(), 13);
  EXPECT_EQ(b.grad().item(), 12);
  EXPECT_EQ(function.arrived, (std::vector{true, true, false}));
  EXPECT_FALSE(outputs[2].requires_grad());
}

TEST(CustomFunction, LearnsWhichOutputsWentUnusedAndWhichInputsNeedNothing) {
  const Tensor a = leaf({2});
  SumAndProduct function;
  function(a, tensor({3.F}))[1].backward();
  EXPECT_EQ(a.grad().item(), 3);
  EXPECT_EQ(function.arrived, (std::vector{false, true, false}));
  EXPECT_EQ(function.asked, (std::vector{true, false}));
}

TEST(CustomFunction, MayLeaveInputsAndOutputsUndefined) {
  const Tensor x = leaf({2});
  const Tensors outputs =
      record("optional", {Tensor(), x}, Tensors{Tensor(), x},
             [](const Tensors& grads, Needs) -> Gradients { return {Tensor(), 5 * grads[1]}; });
  EXPECT_FALSE(outputs[0].defined());
  outputs[1].backward();
  EXPECT_EQ(x.grad().item(), 5);
}

TEST(CustomFunction, MayRunABackwardPassOfItsOwn) {
  const Tensor x = leaf({3});
  const auto recompute = [x = Saved(x)](const Tensor& grad, Needs) -> Gradients {
    const GradMode recording(true);
    const Tensor input = x->detach().requires_grad_();
    square(input).backward(grad);
    return {input.grad()};
  };
  (2 * record("recomputed", {x}, square(x.detach()), recompute)).backward();
  EXPECT_EQ(x.grad().item(), 12);
}

TEST(CustomFunction, ThatReturnsWrongGradientsIsNamed) {
  const auto run = [](const Gradients& returned) {
    const Tensor x = leaf({1});
    record("faulty", {x}, x, [&](const Tensor&, Needs) { return returned; }).backward();
  };
  EXPECT_ERROR(run({}), Error, "faulty: backward returned 0 gradients for 1 inputs");
  EXPECT_ERROR(run({ones({2})}), ShapeError, "faulty: the gradient (2) does not fit");
  EXPECT_TRUE(grad_enabled());
}

/// Uses `table` twice, so that gradients of different kinds meet in one sum.
struct TiedModel {
  UseRandomKey key{3};
  Tensor table = randn({11, 19}).requires_grad_();
  Tensor gain = randn({19}).requires_grad_();
  Tensor weight = randn({19, 19}).requires_grad_();
  Tensor bias = randn({19}).requires_grad_();

  /// On a new batch at each call.
  Tensor loss() const {
    const Tensor hidden = rms_norm(embedding(randint(0, 11, {3, 5}), table), gain);
    return cross_entropy(linear(gelu(affine(hidden, weight, bias)), table), randint(0, 11, {3, 5}));
  }
  Tensor gradients() const {
    return cat({table.grad().flatten(), gain.grad(), weight.grad().flatten(), bias.grad()});
  }
};

TEST(DeferredGradients, AreBitIdenticalToAWholePass) {
  const Tensor expected = [] {
    const TiedModel model;
    for (int microbatch = 0; microbatch < 3; ++microbatch) model.loss().backward();
    return model.gradients();
  }();

  const TiedModel model;
  std::vector<autograd::DeferredGradients> microbatches(3);
  for (auto& deferred : microbatches) {
    autograd::backward({autograd::gradient_edge(model.loss())}, {ones({})},
                       {.sink = deferred.sink()});
  }
  EXPECT_FALSE(model.weight.grad().defined());
  for (auto& deferred : microbatches) deferred.accumulate();
  EXPECT_TRUE(same_bits(model.gradients(), expected));

  microbatches[0].accumulate();
  EXPECT_TRUE(same_bits(model.gradients(), expected)) << "gradients were added twice";
}

TEST(DeferredGradients, RefuseAnInputThatChangedMeanwhile) {
  const Tensor x = ones({1, 2});
  autograd::DeferredGradients deferred;
  autograd::backward({autograd::gradient_edge(linear(x, ones({1, 2}).requires_grad_()))},
                     {ones({1, 1})}, {.sink = deferred.sink()});
  x += 1;
  EXPECT_ERROR(deferred.accumulate(), Error, "changed in place");
}

}  // namespace
}  // namespace troupe::test
