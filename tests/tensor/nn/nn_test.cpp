// Modules, layers and the optimizers that train them.

#include "troupe/tensor/nn.hpp"

#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "reference.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe::test {
namespace {

using optim::AdamW;
using optim::Optimizer;
using optim::SGD;

/// The twin of `make_model` in tests/reference/make_ops.py, with its weights.
struct ReferenceModel : nn::Sequential {
  static constexpr int steps = 5;

  explicit ReferenceModel(DType dtype = DType::f32) {
    add<nn::Embedding>(7, 5);
    add<nn::LayerNorm>(5);
    add<nn::Linear>(5, 19);
    add<nn::Apply>(tanh);
    add<nn::Dropout>(0.5);
    add<nn::RmsNorm>(19);
    add<nn::Linear>(19, 7, false);
    eval();
    to(dtype);
    load(references_under("model/start/"));
  }

  Tensor logits() { return forward(reference("input/ids")); }
  Tensor loss() { return cross_entropy(logits(), reference("input/targets")); }

  void expect_weights(const std::string& optimizer) const {
    for (const nn::NamedTensor& named : named_tensors()) {
      EXPECT_TRUE(close(named.tensor, reference("model/" + optimizer + "/" + named.name)))
          << named.name << " after " << optimizer;
    }
  }
};

/// Trains with a scaled loss, which `grad_scale` has to undo.
void expect_pytorchs_steps(const std::string& name, const auto& rule) {
  for (const DType dtype : {DType::f32, DType::f64}) {
    ReferenceModel model(dtype);
    Optimizer optimizer(model.parameters(), rule);
    for (int step = 0; step < ReferenceModel::steps; ++step) {
      optimizer.zero_grad();
      (64 * model.loss()).backward();
      optimizer.step(1.0 / 64);
    }
    model.expect_weights(name);
  }
}

TEST(Layers, MatchPyTorchInNamesValuesAndGradients) {
  ReferenceModel model;
  EXPECT_EQ(model.weights().size(), references_under("model/start/").size());
  EXPECT_TRUE(close(model.logits(), reference("model/logits")));
  model.loss().backward();
  for (const nn::NamedTensor& named : model.named_tensors()) {
    EXPECT_TRUE(close(named.tensor.grad(), reference("model/grad/" + named.name))) << named.name;
  }
}

TEST(Layers, StartFromPyTorchsDistributions) {
  manual_seed(1);
  const nn::Linear linear(100, 300);
  EXPECT_NEAR(max(linear.weight).item(), 0.1, 1e-4);
  EXPECT_NEAR(min(linear.bias).item(), -0.1, 5e-3);
  EXPECT_NEAR(stddev(nn::Embedding(100, 300).weight).item(), 1, 0.02);
  EXPECT_TRUE(same_bits(nn::LayerNorm(3).weight, ones({3})));
  EXPECT_TRUE(same_bits(nn::LayerNorm(3).bias, zeros({3})));
  EXPECT_TRUE(same_bits(nn::RmsNorm(3).weight, ones({3})));
}

TEST(Layers, DropoutFollowsTheModeOfItsParent) {
  nn::Sequential model;
  model.add<nn::Dropout>(1);
  model.eval();
  EXPECT_EQ(model(ones({})).item(), 1);
  model.train();
  EXPECT_EQ(model(ones({})).item(), 0);
}

TEST(Layers, WeightWithGapsBetweenItsRowsTrainsLikeAnyOther) {
  manual_seed(1);
  const Tensor with_gaps = nn::Linear(256, 3).weight;
  ASSERT_FALSE(with_gaps.is_contiguous());
  const Tensor plain = with_gaps.detach().clone().requires_grad_();
  const Tensor ids = tensor({2, 0, 2});
  for (const Tensor& weight : {with_gaps, plain}) {
    Optimizer optimizer({weight}, AdamW{.lr = 0.1, .eps = 1e-3});
    cross_entropy(linear(embedding(ids, weight), weight), ids).backward();
    optim::clip_grad_norm({weight}, 0.1);
    optimizer.step();
  }
  EXPECT_TRUE(close(with_gaps.grad(), plain.grad()));
  EXPECT_TRUE(close(with_gaps, plain));
}

struct Block : nn::Module {
  nn::Linear& up = add_module<nn::Linear>("up", 3, 3);
  Tensor gain = add_parameter("gain", {3}, nn::init::constant(2));
  Tensor count = add_buffer("count", arange(3));
  nn::Linear& down = add_module<nn::Linear>("down", 3, 3, false);

  using Module::add_buffer;
};

TEST(Module, ListsItsOwnTensorsAndThenEachChilds) {
  const Block block;
  std::vector<std::string> names;
  for (const nn::NamedTensor& named : block.named_tensors("h.0")) names.push_back(named.name);
  EXPECT_EQ(names, (std::vector<std::string>{"h.0.gain", "h.0.count", "h.0.up.weight",
                                             "h.0.up.bias", "h.0.down.weight"}));
  EXPECT_EQ(block.parameters().size(), 4);
}

TEST(Module, MembersNeedDistinctNames) {
  Block block;
  EXPECT_ERROR(block.add_buffer("up", ones({})), Error, "two members called 'up'");
  EXPECT_ERROR(block.add_buffer("gain", ones({})), Error, "two members called 'gain'");
  EXPECT_ERROR(block.add_buffer("", ones({})), Error, "needs a name");
}

TEST(Module, InitialWeightsDependOnlyOnTheSeedAndTheName) {
  const auto initialized = [](uint64_t seed, std::string_view prefix) {
    const Block block;
    for (const nn::NamedTensor& named : block.named_tensors(prefix)) named.initialize(seed);
    EXPECT_FALSE(equal(block.up.weight, block.down.weight));
    return block.up.weight;
  };
  EXPECT_TRUE(same_bits(initialized(1, "a"), initialized(1, "a")));
  EXPECT_FALSE(equal(initialized(1, "a"), initialized(2, "a")));
  EXPECT_FALSE(equal(initialized(1, "a"), initialized(1, "b")));
}

TEST(Module, SkipInitRunsNoInitializerUntilItsScopeEnds) {
  int runs = 0;
  const nn::Init counting = [&](const Tensor&) { ++runs; };
  {
    const nn::SkipInit skip;
    const nn::Embedding skipped(2, 2, counting);
    EXPECT_EQ(runs, 0);
  }
  const nn::Embedding initialized(2, 2, counting);
  EXPECT_EQ(runs, 1);
}

TEST(Module, LoadCopiesParametersAndBuffers) {
  const Block source;
  source.count += 5;
  Block block;
  block.load(source.weights());
  source.count += 5;
  EXPECT_TRUE(same_bits(block.down.weight, source.down.weight));
  EXPECT_TRUE(same_bits(block.count, arange(5, 8)));
}

TEST(Module, LoadThatDoesNotFitChangesNothing) {
  Block block;
  Weights weights = block.weights();
  weights["gain"] = LazyTensor::of(zeros({3}));
  weights["down.weight"] = LazyTensor::of(zeros({1, 3}));
  EXPECT_ERROR(block.load(weights), InputError,
               "'down.weight' is (1, 3) in the weights, but (3, 3) in the model");
  weights.erase("down.weight");
  EXPECT_ERROR(block.load(weights), InputError, "the weights have no tensor 'down.weight'");
  EXPECT_TRUE(same_bits(block.gain, full({3}, 2)));
}

TEST(Module, ToConvertsOnlyFloatingPointAndTrainingGoesOn) {
  Block block;
  const Tensor old_graph = sum(block.gain);
  old_graph.backward();
  block.to(DType::bf16);
  sum(square(block.gain)).backward();
  EXPECT_TRUE(same_bits(block.gain.grad(), full({3}, 1 + 4, DType::bf16)));
  EXPECT_EQ(block.count.dtype(), DType::i64);
  EXPECT_ERROR(block.to(DType::i32), TypeError, "i32 is not floating point");
}

TEST(Module, FrozenParametersPassGradientsButGetNone) {
  Block block;
  block.down.freeze();
  sum(block.down(block.up(ones({3})))).backward();
  EXPECT_TRUE(block.up.weight.grad().defined());
  EXPECT_FALSE(block.down.weight.grad().defined());
  block.freeze(false);
  EXPECT_TRUE(block.down.weight.requires_grad());
}

TEST(Optimizers, SgdMatchesPyTorch) {
  expect_pytorchs_steps("sgd", SGD{.lr = 0.1});
  expect_pytorchs_steps("momentum", SGD{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.05});
  expect_pytorchs_steps("nesterov", SGD{.lr = 0.1, .momentum = 0.8, .nesterov = true});
}

TEST(Optimizers, AdamWMatchesPyTorch) {
  expect_pytorchs_steps("adamw", AdamW{});
  expect_pytorchs_steps(
      "tuned", AdamW{.lr = 0.02, .beta1 = 0.8, .beta2 = 0.9, .eps = 1e-3, .weight_decay = 0.3});
}

TEST(Optimizers, ClippingMatchesPyTorch) {
  ReferenceModel model;
  Optimizer optimizer(model.parameters(), SGD{.lr = 0.5});
  std::vector<double> norms;
  for (int step = 0; step < ReferenceModel::steps; ++step) {
    optimizer.zero_grad();
    model.loss().backward();
    norms.push_back(optim::clip_grad_norm(model.parameters(), 0.25));
    optimizer.step();
  }
  EXPECT_TRUE(close(tensor(norms), reference("model/norms")));
  model.expect_weights("clipped");
}

/// A parameter of ones, whose gradient is `grad`.
Tensor with_grad(const Tensor& grad) {
  Tensor parameter = ones_like(grad).requires_grad_();
  parameter.set_grad(grad);
  return parameter;
}

TEST(Optimizers, ClippingSparesSmallGradientsAndZeroTurnsItOff) {
  const Tensors parameters{with_grad(tensor({3.F})), ones({1}), with_grad(tensor({4.F}))};
  EXPECT_EQ(optim::clip_grad_norm(parameters, 6), 5);
  EXPECT_EQ(optim::clip_grad_norm(parameters, 0), 5);
  EXPECT_EQ(parameters[0].grad().item(), 3);
}

TEST(Optimizers, DecayFromRankSparesVectors) {
  const Tensor vector = with_grad(zeros({2}));
  const Tensor matrix = with_grad(zeros({2, 2}));
  Optimizer({vector, matrix}, AdamW{.lr = 0.5, .weight_decay = 0.5, .decay_from_rank = 2}).step();
  EXPECT_TRUE(same_bits(vector, ones({2})));
  EXPECT_TRUE(same_bits(matrix, full({2, 2}, 0.75)));
}

TEST(Optimizers, AdamWUpdatesParametersOfAnyShapeAndLayout) {
  for (const Tensor& parameter : {ones({}), ones({0}), ones({3, 2}).transpose(),
                                  ones({2, 3, 4}).slice(1, 1), ones({6}).slice(0, 0, 6, 2)}) {
    parameter.set_grad(ones_like(parameter));
    Optimizer({parameter}, AdamW{.lr = 0.25, .weight_decay = 0}).step();
    EXPECT_TRUE(close(parameter, full(parameter.shape(), 0.75)));
  }
}

TEST(Optimizers, ParameterWithoutAGradientIsLeftAlone) {
  const Tensor parameter = with_grad(ones({2}));
  Optimizer optimizer({parameter}, AdamW{});
  optimizer.zero_grad();
  optimizer.step();
  EXPECT_TRUE(same_bits(parameter, ones({2})));
  EXPECT_EQ(optimizer.groups()[0].states[0].steps, 0);
}

TEST(Optimizers, GroupsHaveTheirOwnRulesAndRates) {
  struct Signs {
    double lr = 0.5;
    void operator()(const optim::Update& update) const {
      update.parameter -= update.lr * sign(update.grad);
    }
  };
  const Tensor a = with_grad(tensor({4.F}));
  const Tensor b = with_grad(tensor({4.F}));
  Optimizer optimizer({a}, SGD{.lr = 1});
  optimizer.add_group({b}, Signs{});
  optimizer.step();
  optimizer.set_lr(2);
  optimizer.step();
  EXPECT_EQ(a.item(), 1 - 4 - 8);
  EXPECT_EQ(b.item(), 1 - 0.5 - 2);
}

TEST(Optimizers, StepBetweenForwardAndBackwardIsNoticed) {
  const Tensor parameter = with_grad(ones({2}));
  const Tensor loss = sum(square(parameter));
  Optimizer({parameter}, AdamW{}).step();
  EXPECT_ERROR(loss.backward(), Error, "changed in place");
}

}  // namespace
}  // namespace troupe::test
