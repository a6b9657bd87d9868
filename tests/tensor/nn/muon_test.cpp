#include "graph_checks.hpp"
#include "reference.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe::test {
namespace {

using optim::Muon;

/// Compares how far the weights have moved, since beside the weights that is small.
void expect_pytorchs_muon(const std::string& name, const Muon& rule) {
  for (const std::string matrix : {"wide", "tall"}) {
    const Tensor start = reference("muon/start/" + matrix);
    const Tensor parameter = start.to(test_device()).clone().requires_grad_();
    optim::Optimizer optimizer({parameter}, rule);
    for (const Tensor& grad : unbind(reference("muon/grads/" + matrix))) {
      parameter.set_grad((4 * grad).to(test_device()));
      optimizer.step(0.25);
    }
    const Tensor expected = reference(fmt::format("muon/{}/{}", name, matrix)) - start;
    // A GPU adds in another order, and the iteration magnifies one different rounding to bf16.
    const double share = test_device().is_cpu() ? 1e-3 : 0.05;
    EXPECT_TRUE(
        close(parameter.to(Device{}) - start, expected, 0, share * max(abs(expected)).item()))
        << name << ", " << matrix;
  }
}

TEST(DeviceMuon, MatchesPyTorch) {
  expect_pytorchs_muon("default", {});
  expect_pytorchs_muon("plain", {.lr = 0.1,
                                 .momentum = 0.5,
                                 .nesterov = false,
                                 .adjust_lr = Muon::AdjustLr::match_rms_adamw});
  expect_pytorchs_muon("tuned", {.lr = 0.05,
                                 .weight_decay = 0.5,
                                 .ns_coefficients = {2, -1.5, 0.5},
                                 .eps = 4,
                                 .ns_steps = 3,
                                 .adjust_lr = Muon::AdjustLr::spectral_unclamped});
}

struct MixedParameters : nn::Module {
  MixedParameters() {
    nn::tie(tied.weight, second_table.weight);
    optim::exclude_from_muon(head.weight);
    for (const nn::NamedTensor& named : named_tensors()) named.initialize(1);
    keep_row_gradient(table.weight);
  }

  void train_with(const auto& rule, double lr) {
    optim::Optimizer optimizer(parameters(), rule);
    optimizer.set_lr(lr);
    for (int step = 0; step < 2; ++step) {
      optimizer.zero_grad();
      // No gradient depends on the hidden matrix, so the rule for that changes no other parameter.
      const Tensor x = head(tied(table(arange(step, 3))));
      sum(square(x) + hidden(x.detach()) + sum(sin(filter))).backward();
      optimizer.step();
    }
  }

  nn::Embedding& table = add_module<nn::Embedding>("table", 5, 4);
  nn::Linear& tied = add_module<nn::Linear>("tied", 4, 4);
  nn::Embedding& second_table = add_module<nn::Embedding>("second_table", 4, 4);
  nn::Linear& head = add_module<nn::Linear>("head", 4, 3);
  nn::Linear& hidden = add_module<nn::Linear>("hidden", 3, 3);
  Tensor filter = add_parameter("filter", {2, 2, 2}, nn::init::normal(1));
};

TEST(Muon, AllButHiddenMatricesTakeAdamWAtARateThatFollowsTheSchedule) {
  const optim::AdamW adamw{.lr = 0.125, .beta1 = 0.5};
  MixedParameters mixed;
  mixed.train_with(Muon{.lr = 0.5, .adamw = adamw}, 0.25);
  MixedParameters plain;
  plain.train_with(adamw, 0.0625);
  const Weights expected = plain.weights();
  for (const nn::NamedTensor& named : mixed.named_tensors()) {
    EXPECT_EQ(equal(named.tensor, expected.at(named.name).read()), named.name != "hidden.weight")
        << named.name;
  }
}

TEST(DeviceMuon, StackedMatricesAreOrthogonalizedOneByOne) {
  const Tensor stacked = weight({12, 3});
  optim::set_muon_matrices(stacked, 3);
  stacked.set_grad(noise({12, 3}));
  Tensors parts;
  for (int64_t first = 0; first < 12; first += 4) {
    parts.push_back(stacked.detach().narrow(0, first, 4).clone().requires_grad_());
    parts.back().set_grad(stacked.grad().narrow(0, first, 4));
  }
  optim::Optimizer({stacked}, Muon{.lr = 1}).step();
  optim::Optimizer(parts, Muon{.lr = 1}).step();
  EXPECT_TRUE(close(stacked, cat(parts), 0, test_device().is_cpu() ? 0 : 0.05));
  EXPECT_ERROR(optim::set_muon_matrices(stacked, 5), ShapeError, "(12, 3) is no stack of 5");
}

TEST(Muon, AGradientOfZerosOnlyDecaysAndBadSettingsAreRefusedAtOnce) {
  const Tensor parameter = ones({2, 3}).requires_grad_();
  parameter.set_grad(zeros({2, 3}));
  optim::Optimizer({parameter}, Muon{.lr = 0.5, .weight_decay = 0.5}).step();
  EXPECT_TRUE(equal(parameter, full({2, 3}, 0.75)));
  EXPECT_ERROR(optim::Optimizer({parameter}, Muon{.momentum = 1}), InputError,
               "momentum is 1; use");
  EXPECT_ERROR(optim::Optimizer({parameter}, Muon{.ns_steps = 100}), InputError, "from 0 to 99");
}

}  // namespace
}  // namespace troupe::test
