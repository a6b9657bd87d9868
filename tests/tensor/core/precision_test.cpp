// Computing in bf16 with weights and sums in f32, and attention with shared heads.

#include "cpu/backend.hpp"
#include "graph_checks.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe::test {
namespace {

Tensor rounded(const Tensor& x) { return x.detach().to(DType::bf16).to(DType::f32); }

/// Whether the difference is within `share` of `expected`, by their norms.
testing::AssertionResult within(const Tensor& actual, const Tensor& expected, double share) {
  const double error = (norm(actual.to(DType::f64) - expected) / norm(expected)).item();
  return testing::AssertionResult(error <= share) << "it is off by " << error;
}

TEST(DevicePrecision, ProductRoundsItsOperandsAndAddsInF32) {
  // A sum in bf16 would stop growing at 256, and unrounded operands would give 4108.
  const Tensor x = full({1, 4096}, 1.003, test_device());
  const Tensor w = ones({2, 4096}, test_device());
  EXPECT_GT(linear(x, w)[0][0].item(), 4107);
  const UsePrecision bf16(Precision::bf16);
  EXPECT_TRUE(same_bits(linear(x, w), full({1, 2}, 4096, {DType::bf16, test_device()})));
  EXPECT_EQ(linear(x.to(DType::f64), w.to(DType::f64)).dtype(), DType::f64);
}

TEST(DevicePrecision, WeightGradientsAddUpInF32) {
  const Tensor w = weight({8, 16});
  const Tensor bias = weight({8});
  Tensor expected = zeros_like(w);
  Tensor expected_bias = zeros_like(bias);
  for (int microbatch = 0; microbatch < 5; ++microbatch) {
    const Tensor x = noise({32, 16});
    const Tensor grad = rounded(noise({32, 8}));
    expected = expected + matmul(grad.transpose(), rounded(x));
    expected_bias = expected_bias + sum(grad, 0);
    const Tensor y = [&] {
      const UsePrecision bf16(Precision::bf16);
      return linear(x, w, bias);
    }();
    y.backward(grad);
  }
  EXPECT_EQ(w.grad().dtype(), DType::f32);
  EXPECT_TRUE(within(w.grad(), expected, 1e-5));
  EXPECT_TRUE(within(bias.grad(), expected_bias, 1e-5));
}

TEST(DevicePrecision, OperationsAndGradientsAreNearThoseInF32) {
  struct Case {
    const char* name;
    DType result;
    std::function<Tensor(const Tensor& x, const Tensor& w)> f;
  };
  const Tensor classes = randint(0, 8, {2, 4, 8}, test_device());
  const std::vector<Case> cases{
      {"matmul", DType::bf16, [](auto& x, auto& w) { return matmul(x, w[0].transpose()); }},
      {"conv2d", DType::bf16,
       [](auto& x, auto& w) { return conv2d(x, w, w[0][0][0].slice(0, 4)); }},
      {"conv_transpose2d", DType::bf16, [](auto& x, auto& w) { return conv_transpose2d(x, w); }},
      {"attention", DType::bf16,
       [](auto& x, auto& w) { return attention(x, w.slice(0, 2), x, {.causal = true}); }},
      {"masked attention", DType::bf16,
       [](auto& x, auto& w) { return attention(x, x * 0.1, x, {.mask = w[0]}); }},
      {"layer_norm", DType::bf16,
       [](auto& x, auto& w) { return layer_norm(matmul(x, w[0]), w[1][0][0], w[2][0][0]); }},
      {"batch_norm", DType::bf16,
       [](auto& x, auto& w) { return batch_norm(matmul(x, w[0]), w[1][0][0].slice(0, 4), {}); }},
      {"rms_norm", DType::f32, [](auto& x, auto& w) { return rms_norm(x, w[1][0][0]); }},
      {"cross_entropy", DType::f32,
       [&](auto& x, auto& w) { return cross_entropy(matmul(x, w[0]), classes); }},
  };
  const Tensor x = weight({2, 4, 8, 8});
  const Tensor w = weight({4, 4, 8, 8});
  for (const auto& [name, result, f] : cases) {
    SCOPED_TRACE(name);
    const Tensor expected = f(x, w);
    const Tensor mix = noise(expected.shape());
    const Tensors expected_grads = autograd::grad(sum(expected * mix), {x, w});
    const UsePrecision bf16(Precision::bf16);
    const Tensor actual = f(x, w);
    EXPECT_EQ(actual.dtype(), result);
    EXPECT_TRUE(within(actual, expected, 0.01));
    const Tensors grads = autograd::grad(sum(actual * mix), {x, w});
    for (const int i : {0, 1}) EXPECT_TRUE(within(grads[i], expected_grads[i], 0.03));
  }
}

TEST(DevicePrecision, MasterWeightsKeepUpdatesThatAreTooSmallForBf16) {
  const Tensor w = ones({1, 1}, test_device()).requires_grad_();
  optim::Optimizer optimizer({w}, optim::SGD{.lr = 1.0 / 4096});
  const UsePrecision bf16(Precision::bf16);
  for (int step = 0; step < 64; ++step) {
    linear(ones_like(w), w).backward();
    optimizer.step();
    optimizer.zero_grad();
  }
  EXPECT_EQ(w.item(), 1 - 1.0 / 64);
}

TEST(DevicePrecision, ModuleChangesItsTypeAndItsDeviceSeparately) {
  nn::Linear layer(2, 2);
  layer.to(DType::bf16);
  layer.to(test_device());
  EXPECT_EQ(layer.weight.dtype(), DType::bf16);
  layer.to(DType::f64);
  EXPECT_EQ(layer.weight.device(), test_device());
}

TEST(Precision, ProductTakesEveryLayout) {
  const auto matrices = [](int64_t rows, int64_t columns, bool by_columns, DType type) {
    const Tensor x =
        rounded(by_columns ? randn({2, columns, rows + 1}) : randn({2, rows, columns + 1}));
    return x.to(type).slice(2, 1);
  };
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (int bits = 0; bits < 256; ++bits) {
      const auto bit = [bits](int i) { return (bits >> i & 1) != 0; };
      const auto size = [&](int side) { return bit(side) ? 1 : side + (bit(7) ? 67 : 3); };
      const auto operand = [&](int rows, int columns, int flag, DType type) {
        const Tensor whole = matrices(size(rows), size(columns), bit(flag), type);
        return bit(flag) ? whole.transpose() : whole;
      };
      const Tensor a = operand(0, 1, 3, dtype);
      const Tensor b = operand(1, 2, 4, dtype);
      const Tensor out = operand(0, 2, 5, DType::f32);
      const Tensor expected = matmul(a.to(DType::f64), b.to(DType::f64)) + out * bit(6);
      cpu::matmul(out, a, b, bit(6));
      EXPECT_TRUE(close(out, expected, 1e-5, 1e-5)) << "case " << bits;
    }
  }
}

TEST(Precision, TypesMixOnlyUnderBf16) {
  const Tensor narrow = ones({2, 2}, DType::bf16);
  EXPECT_ERROR(linear(narrow, ones({2, 2})), TypeError, "one tensor is bf16 and another f32");
  const UsePrecision bf16(parse_precision("bf16"));
  EXPECT_EQ(linear(ones({2, 2}), narrow).dtype(), DType::bf16);
  EXPECT_ERROR(linear(narrow, ones({2, 2}, DType::f64)), TypeError, "bf16 and another f64");
  EXPECT_ERROR(parse_precision("fp16"), InputError, "'fp16' is not a precision; use fp32 or bf16");
}

TEST(DeviceAttention, SharedHeadsEqualRepeatedOnes) {
  // Fused, and composed. There are more queries than the CPU takes in one block.
  for (const DType dtype : {DType::f32, DType::f64}) {
    const auto heads = [&](int64_t count) {
      return noise({2, count, 70, 4}).to(dtype).requires_grad_();
    };
    const Tensors leaves{heads(6), heads(2), heads(2)};
    const Tensor mix = noise(leaves[0].shape());
    const auto results = [&](const std::function<Tensor(const Tensor&)>& prepare) {
      const UseRandomKey key(5);
      const Tensor out = attention(leaves[0], prepare(leaves[1]), prepare(leaves[2]),
                                   {.causal = true, .dropout = 0.1});
      Tensors all = autograd::grad(sum(out * mix), leaves);
      all.push_back(out);
      return cat(all, 1);
    };
    const Tensor owners = tensor<int64_t>({0, 0, 0, 1, 1, 1}).to(test_device());
    EXPECT_TRUE(close(results(std::identity{}),
                      results([&](const Tensor& x) { return index_select(x, 1, owners); }), 1e-4,
                      1e-5));
  }
  const Tensor pairs = ones({1, 2, 1, 1});
  EXPECT_ERROR(attention(ones({1, 3, 1, 1}), pairs, pairs), ShapeError, "3 heads cannot share 2");
}

}  // namespace
}  // namespace troupe::test
