// Recurrent layers, multi-head attention, group norm and adaptive pooling. The named cases have
// twins in tests/reference/make_layers.py.

#include <map>

#include "graph_checks.hpp"
#include "reference.hpp"
#include "troupe/tensor/nn.hpp"

namespace troupe::test {
namespace {

using NamedInputs = std::map<std::string, Tensor>;

/// Loads PyTorch's state dict, and expects its outputs and all its gradients.
void expect_pytorchs_layer(const std::string& name, nn::Module& module,
                           const std::function<Tensors(NamedInputs&)>& call) {
  SCOPED_TRACE(name);
  const Weights state = references_under(name + "/weights/");
  EXPECT_EQ(module.named_tensors().size(), state.size());
  module.load(state);
  module.to(test_device());
  NamedInputs tensors;
  for (const auto& [key, lazy] : references_under(name + "/input/")) {
    tensors[key] = lazy.read().to(test_device());
    if (is_floating(lazy.dtype)) tensors[key].requires_grad_();
  }

  const Tensors outputs = call(tensors);
  Tensors totals;
  for (const Tensor& output : outputs) {
    const Tensor expected = reference(fmt::format("{}/output/{}", name, totals.size()));
    EXPECT_TRUE(close(output, expected, 1e-5, 2e-6)) << "output " << totals.size();
    totals.push_back(sum(sin(output)));
  }
  sum(stack(totals)).backward();
  for (const nn::NamedTensor& named : module.named_tensors()) tensors[named.name] = named.tensor;
  for (const auto& [key, tensor] : tensors) {
    if (!tensor.requires_grad()) continue;
    const Tensor expected = reference(fmt::format("{}/grad/{}", name, key));
    EXPECT_TRUE(close(tensor.grad(), expected, 2e-5, 1e-5)) << "the gradient of " << key;
  }
}

Tensors parts_of(const nn::GRU::Result& result) { return {result.output, result.h}; }
Tensors parts_of(const nn::LSTM::Result& result) {
  return {result.output, result.state.h, result.state.c};
}
Tensors parts_of(const nn::MultiheadAttention::Result& result) {
  return {result.output, result.weights};
}

TEST(DeviceRnn, GruMatchesPyTorch) {
  nn::GRU plain(4, 3, {.bias = false});
  expect_pytorchs_layer("gru", plain, [&](NamedInputs& in) { return parts_of(plain(in["x"])); });
  nn::GRU deep(4, 2, {.num_layers = 2, .batch_first = true, .bidirectional = true});
  expect_pytorchs_layer("deep gru", deep,
                        [&](NamedInputs& in) { return parts_of(deep(in["x"], in["h"])); });
}

TEST(DeviceRnn, LstmMatchesPyTorch) {
  nn::LSTM lstm(4, 3, {.num_layers = 2, .bidirectional = true, .proj_size = 2});
  expect_pytorchs_layer("deep lstm", lstm, [&](NamedInputs& in) {
    return parts_of(lstm(in["x"], {in["h"], in["c"]}));
  });
}

TEST(DeviceRnn, LengthsMatchPackedSequencesWhateverThePaddingHolds) {
  nn::LSTM lstm(4, 2, {.num_layers = 2, .batch_first = true, .bidirectional = true});
  expect_pytorchs_layer("packed lstm", lstm, [&](NamedInputs& in) {
    in["x"].detach()[2].slice(0, 1).copy_(NAN);
    return parts_of(lstm(in["x"], {}, in["lengths"]));
  });
  const Tensor x = noise({2, 3, 4});
  for (const int64_t length : {0, 4}) {
    EXPECT_ERROR(sum(lstm(x, {}, tensor<int64_t>({3, length})).output).item(), InputError,
                 "the length of sequence 1 is out of range");
  }
}

TEST(Rnn, DropoutActsBetweenLayersAndOnlyInTraining) {
  const Tensor x = randn({5, 2, 4});
  nn::GRU deep(4, 8, {.num_layers = 2, .dropout = 0.5});
  const auto [output, h] = deep(x);
  EXPECT_TRUE(all(output != 0).item<bool>());
  deep.eval();
  EXPECT_TRUE(same_bits(deep(x).h[0], h[0]));
  EXPECT_FALSE(equal(deep(x).h[1], h[1]));
  EXPECT_TRUE(same_bits(deep(x).output, deep(x).output));
}

TEST(Rnn, WrongSizesAreRefusedWithTheRightOnes) {
  EXPECT_ERROR(nn::LSTM(4, 3, {.num_layers = 0}), InputError, "num_layers 0; make each at least 1");
  EXPECT_ERROR(nn::LSTM(4, 3, {.proj_size = 3}), InputError, "less than the hidden size 3");
  EXPECT_ERROR(nn::GRU(4, 3, {.proj_size = 2}), InputError, "only an LSTM has a projection");
  const nn::LSTM lstm(4, 3, {.bidirectional = true});
  EXPECT_ERROR(lstm(ones({5, 4})), ShapeError, "the input is (5, 4); give (time, batch, 4)");
  EXPECT_ERROR(lstm(ones({0, 2, 4})), ShapeError, "at least one step");
  EXPECT_ERROR(lstm(ones({5, 7, 4}), {{}, ones({1, 7, 3})}), ShapeError, "c is (1, 7, 3)");
  EXPECT_ERROR(lstm(ones({5, 7, 4}), {}, arange(5)), ShapeError, "each of the 7 sequences");
}

TEST(DeviceMultiheadAttention, MatchesPyTorchWithAndWithoutTheWeights) {
  for (const bool need_weights : {false, true}) {
    const auto parts = [&](const nn::MultiheadAttention::Result& result) {
      EXPECT_EQ(result.weights.defined(), need_weights);
      return Tensors{result.output};
    };
    nn::MultiheadAttention causal(6, 2, {.batch_first = true});
    expect_pytorchs_layer("causal", causal, [&](NamedInputs& in) {
      return parts(
          causal(in["x"], in["x"], in["x"], {.need_weights = need_weights, .is_causal = true}));
    });
  }

  const auto both_ways = [](const nn::MultiheadAttention& module, const Tensors& in,
                            nn::MultiheadCall call) {
    const Tensor without = module(in[0], in[1], in[2], call).output;
    call.need_weights = true;
    const Tensors with = parts_of(module(in[0], in[1], in[2], call));
    return Tensors{(without + with[0]) / 2, with[1]};
  };
  nn::MultiheadAttention cross(6, 3, {.kdim = 4, .vdim = 5});
  expect_pytorchs_layer("cross", cross, [&](NamedInputs& in) {
    return both_ways(cross, {in["q"], in["k"], in["v"]},
                     {.key_padding_mask = in["padding"], .attn_mask = in["mask"]});
  });
  nn::MultiheadAttention appended(
      6, 2, {.bias = false, .add_bias_kv = true, .add_zero_attn = true, .batch_first = true});
  expect_pytorchs_layer("appended", appended, [&](NamedInputs& in) {
    return both_ways(appended, {in["x"], in["y"], in["y"]},
                     {.attn_mask = in["mask"], .average_attn_weights = false, .is_causal = true});
  });
}

TEST(MultiheadAttention, AQueryThatSeesNothingHasNoWeightAndDropoutEndsWithTraining) {
  nn::MultiheadAttention module(4, 2, {.dropout = 0.5});
  const Tensor x = randn({6, 2, 4}).requires_grad_();
  const nn::MultiheadCall call{(arange(2) == 0).unsqueeze(1).expand({2, 6}), true};
  const auto [output, weights] = module(x, x, x, call);
  sum(output).backward();
  EXPECT_TRUE(all(isfinite(x.grad())).item<bool>());
  EXPECT_TRUE(equal(weights[0], zeros({6, 6})));
  EXPECT_FALSE(close(sum(weights[1], 1), ones({6})));
  EXPECT_FALSE(equal(module(x, x, x).output, module(x, x, x).output));
  module.eval();
  EXPECT_TRUE(close(sum(module(x, x, x, call).weights[1], 1), ones({6})));
}

TEST(MultiheadAttention, WrongSizesAreRefusedWithTheRightOnes) {
  EXPECT_ERROR(nn::MultiheadAttention(6, 4), InputError, "4 heads cannot share 6 features");
  const nn::MultiheadAttention module(4, 2);
  const Tensor x = ones({3, 2, 4});
  EXPECT_ERROR(module(x, x, x.transpose(0, 1)), ShapeError, "give (time, batch, features)");
  EXPECT_ERROR(module(x, x, x, {ones({3, 2})}), ShapeError, "(batch, keys), which is (2, 3)");
  EXPECT_ERROR(module(x, x, x, {.attn_mask = ones({2, 3, 3})}), ShapeError, "(3, 3) or (4, 3, 3)");
  EXPECT_ERROR(module(x, x, x, {ones({2, 3}, DType::i64)}), TypeError, "a mask is i64");
}

TEST(DeviceImageLayers, GroupNormAndAdaptivePoolingMatchPyTorch) {
  nn::Sequential model;
  model.add<nn::GroupNorm>(2, 4, 0.01);
  model.add<nn::AdaptiveMaxPool2d>(Extent{4, 3});
  model.add<nn::GroupNorm>(1, 4, 1e-5, false);
  model.add<nn::AdaptiveAvgPool2d>(Extent{3, 2});
  model.add<nn::Apply>([](const Tensor& x) { return x.flatten(2); });
  model.add<nn::AdaptiveMaxPool1d>(4);
  model.add<nn::AdaptiveAvgPool1d>(3);
  expect_pytorchs_layer("images", model, [&](NamedInputs& in) { return Tensors{model(in["x"])}; });
  EXPECT_ERROR(nn::GroupNorm(3, 4), ShapeError, "3 groups cannot share 4 channels");
  EXPECT_ERROR(model(noise({2, 6, 3, 3})), ShapeError, "give one number per channel");
  EXPECT_ERROR(adaptive_avg_pool2d(ones({1, 1, 2, 2}), 0), ShapeError, "adaptive_avg_pool2d");
}

TEST(DeviceSequenceLayers, ReplayFromAGraphAndStayNearTheirValuesInBf16) {
  nn::LSTM lstm(4, 3, {.num_layers = 2, .dropout = 0.3, .bidirectional = true});
  nn::GRU gru(6, 4);
  nn::MultiheadAttention mixer(4, 2, {.dropout = 0.1, .add_bias_kv = true});
  const std::vector<nn::Module*> modules{&lstm, &gru, &mixer};
  for (nn::Module* module : modules) module->to(test_device());
  const auto forward = [&](const Tensors& in) {
    const Tensor y = gru(lstm(in[0], {}, in[1]).output).output;
    return parts_of(mixer(y, y, y, {.need_weights = true, .is_causal = true}));
  };
  const auto arguments = [](int64_t length) {
    return Tensors{noise({3, 2, 4}), tensor<int64_t>({length, 3}).to(test_device())};
  };
  expect_replays_equal(forward, {arguments(1), arguments(2), arguments(3)});

  for (nn::Module* module : modules) module->eval();
  const Tensors in = arguments(2);
  const Tensor exact = forward(in)[0];
  const UsePrecision bf16(Precision::bf16);
  const Tensor rounded = forward(in)[0];
  EXPECT_EQ(rounded.dtype(), DType::bf16);
  EXPECT_TRUE(close(rounded, exact, 0, 0.02));
  sum(rounded).backward();
  EXPECT_EQ(lstm.parameters()[0].grad().dtype(), DType::f32);
}

}  // namespace
}  // namespace troupe::test
