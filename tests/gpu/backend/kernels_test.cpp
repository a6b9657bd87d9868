// What only a GPU's kernels have: sizes at which they change their plan, bf16, and faults that are
// found late. The suites named Device* in tests/tensor cover the rest. The reference is the CPU.

#include <functional>

#include <gtest/gtest.h>

#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/formulas.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe::test {
namespace {

using Computation = std::function<Tensor(const Tensors&)>;

/// The result, and then the gradient of each input that is floating point.
Tensors results_on(Device device, DType dtype, const Computation& compute, const Tensors& inputs) {
  const UseRandomKey key(3);
  Tensors leaves;
  for (const Tensor& x : inputs) {
    leaves.push_back(is_floating(x.dtype()) ? x.to({dtype, device}).detach().requires_grad_()
                                            : x.to(device));
  }
  Tensors results{compute(leaves)};
  results[0].backward(randn(results[0].shape()).to(DType::bf16).to(results[0].options()));
  for (const Tensor& leaf : leaves) {
    if (leaf.requires_grad()) results.push_back(leaf.grad());
  }
  return results;
}

/// In f32 and in bf16, against f64 on the CPU. The inputs are exact in all three.
void expect_as_on_cpu(const Computation& compute, Tensors inputs) {
  for (Tensor& x : inputs) x = is_floating(x.dtype()) ? x.to(DType::bf16) : x;
  const Tensors expected = results_on({}, DType::f64, compute, inputs);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Tensors actual = results_on(cuda(), dtype, compute, inputs);
    const double precision = dtype == DType::f32 ? 1e-5 : 0x1p-6;
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(close(actual[i], expected[i], 0, precision * max(abs(expected[i])).item()))
          << "result " << i << " in " << to_string(dtype);
    }
  }
}

class CudaKernels : public testing::Test {
 protected:
  void SetUp() override {
    REQUIRE_CUDA(1);
    manual_seed(1);
  }
};

TEST_F(CudaKernels, ConvertBetweenAllTypesAsTheCpuDoes) {
  const Tensor reals = tensor(
      {0., -0., 0.4, -1.5, 255.9, 257., -3e9, 65520., 1e-6, 1 + 0x1p-8, 1e19, -1e39, 1e-300});
  const Tensor integers = tensor<int64_t>({0, 1, -1, 257, (1 << 24) + 1, INT64_MAX, INT64_MIN});
  constexpr int types = static_cast<int>(DType::f64) + 1;
  for (int pair = 0; pair < types * types; ++pair) {
    const auto from = static_cast<DType>(pair / types);
    const auto to = static_cast<DType>(pair % types);
    SCOPED_TRACE(fmt::format("from {} to {}", from, to));
    const Tensor x = cat({reals.to(from), integers.to(from)});
    EXPECT_TRUE(same_bits(x.to(cuda()).to(to), x.to(to)));
    for (const Operand& number :
         {Operand(true), Operand(INT64_MAX), Operand(-2.7), Operand(1e300)}) {
      EXPECT_TRUE(same_bits(full({3}, number, {to, cuda()}), full({3}, number, to)));
    }
  }
}

/// The parts that `F` has, as `MapKernel` numbers them.
template <class F>
std::vector<int> parts_of() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    std::vector<int> parts{MapKernel::value};
    if (!std::is_void_v<decltype(formulas::evaluate<F, 0, float>(float{I}...))>) parts.push_back(0);
    if (!std::is_void_v<decltype(formulas::evaluate<F, 1, float>(float{I}...))>) parts.push_back(1);
    if (!std::is_void_v<decltype(formulas::evaluate<F, 2, float>(float{I}...))>) parts.push_back(2);
    return parts;
  }(std::make_integer_sequence<int, F::arity + 1>{});
}

// Contiguous vectors have a kernel for each part of each formula, and all other layouts share one.
TEST_F(CudaKernels, EveryFormulaGivesTheSameBitsInBothKindsOfMap) {
  const auto all = []<class... Fs>(formulas::List<Fs...>) {
    return std::vector{parts_of<Fs>()...};
  }(formulas::All{});
  const auto run = [](MapKernel kernel, const Tensor& x) {
    const Tensor out = empty_like(x[0]);
    backend(cuda()).map(kernel, out, {x[0], x[1], 0.3, x[2]});
    return out;
  };
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Tensor spaced = rand({3, 40, 2}, {dtype, cuda()}).select(2, 0);
    for (int formula = 0; formula < std::ssize(all); ++formula) {
      for (const int part : all[formula]) {
        EXPECT_TRUE(same_bits(run({formula, part}, spaced.clone()), run({formula, part}, spaced)))
            << "part " << part << " of formula " << formula << " in " << to_string(dtype);
      }
    }
  }
  const Tensor x = randn({40});
  EXPECT_TRUE(
      same_bits(x.to(cuda()).to(DType::bf16).to(DType::f32), x.to(DType::bf16).to(DType::f32)));
}

TEST_F(CudaKernels, TransposeByTilesWithRaggedEdges) {
  for (const DType dtype : {DType::u8, DType::bf16, DType::f32, DType::i64}) {
    for (const Shape& shape : {Shape{16, 16}, Shape{3, 33, 70}, Shape{70, 1, 64, 17}}) {
      const Tensor x = randint(0, 200, shape).to(dtype);
      EXPECT_TRUE(same_bits(x.to(cuda()).transpose().clone(), x.transpose())) << to_string(shape);
    }
  }
}

TEST_F(CudaKernels, BitsDependOnNeitherAlignmentNorTheRun) {
  const Tensor x = randn({37, 131}, cuda());
  const auto compute = [](const Tensor& in) {
    const Tensor targets = arange(37, cuda());
    return cat({sum(in, 1), sum(in, 0), gelu(in).flatten(), layer_norm(in).flatten(),
                cross_entropy(in, targets, Reduce::none)});
  };
  const Tensor expected = compute(x);
  for (const int64_t offset : {0, 1, 2}) {
    const Tensor moved = empty({x.numel() + offset}, cuda()).slice(0, offset).view(x.shape());
    EXPECT_TRUE(same_bits(compute(moved.copy_(x)), expected));
  }
}

TEST_F(CudaKernels, ReductionsInSeveralPassesFindTheFirstOfEqualValuesAndNaN) {
  for (const Shape& shape : {Shape{2, 20'001, 1}, Shape{1, 70'001, 3}}) {
    const Tensor x = randint(0, 5000, shape).to(DType::f32);
    x[0][17'000][0].copy_(NAN);
    x[0][19'000][0].copy_(NAN);
    const Tensor there = x.to(cuda());
    EXPECT_TRUE(same_bits(argmax(there, 1), argmax(x, 1)));
    EXPECT_TRUE(same_bits(argmin(there, 1), argmin(x, 1)));
    const Tensor counts = randint(-9, 1 << 30, shape);
    EXPECT_TRUE(same_bits(sum(counts.to(cuda()), 1), sum(counts, 1)));
    EXPECT_TRUE(same_bits(min(counts.to(cuda()), 1), min(counts, 1)));
  }
}

TEST_F(CudaKernels, RepeatedIndicesAddInTheCpusOrder) {
  const Tensor terms = randn({300, 9}) * exp(5 * randn({300, 9}));
  for (const Tensor& index :
       {randint(0, 11, {300, 9}), randint(0, 11, {300, 1}).expand({300, 9})}) {
    EXPECT_TRUE(
        same_bits(scatter_add(zeros({11, 9}, cuda()), 0, index.to(cuda()), terms.to(cuda())),
                  scatter_add(zeros({11, 9}), 0, index, terms)));
  }
}

TEST_F(CudaKernels, IndexOutOfRangeIsReportedOnceAndTheStreamGoesOn) {
  const Tensor table = ones({3, 4}, cuda());
  const auto at = [](int64_t i) { return tensor({int64_t{0}, i, int64_t{1}}).to(cuda()); };
  EXPECT_ERROR(sum(embedding(at(3), table)).item(), ShapeError, "the index 3 is outside [0, 3)");
  EXPECT_ERROR(sum(scatter_add(table[0], 0, at(-1), table[1].slice(0, 1))).item(), ShapeError,
               "the index -1 is outside [0, 4)");
  EXPECT_ERROR(cross_entropy(table, at(4)).item(), ShapeError, "the target 4 is outside [0, 4)");
  EXPECT_EQ(sum(embedding(at(2), table)).item(), 12);
}

TEST_F(CudaKernels, EmptyTensorsLaunchNothingAndReduceToTheIdentity) {
  const Tensor none = empty({0, 3}, cuda());
  EXPECT_EQ(exp(none).to(Device{}).shape(), (Shape{0, 3}));
  EXPECT_EQ(randn({3, 0}, cuda()).transpose().clone().numel(), 0);
  EXPECT_TRUE(same_bits(sum(none, 0), zeros({3})));
  EXPECT_TRUE(same_bits(matmul(none.transpose(), none), zeros({3, 3})));
  EXPECT_EQ(embedding(empty({0}, {DType::i64, cuda()}), ones({2, 3}, cuda())).numel(), 0);
}

TEST_F(CudaKernels, ProductsTakeBatchesThatAreNotEvenlySpaced) {
  expect_as_on_cpu(
      [](const Tensors& in) { return matmul(in[0].transpose(0, 2), in[1].transpose()); },
      {randn({2, 3, 4, 5, 7}), randn({3, 1, 6, 7})});
}

TEST_F(CudaKernels, NormsMatchOnShortAndLongRows) {
  for (const Shape& shape : {Shape{35, 24}, Shape{3, 4099}}) {
    const Tensors inputs{randn(shape) + 1, randn({shape[1]}), randn({shape[1]})};
    expect_as_on_cpu([](const Tensors& in) { return layer_norm(in[0], in[1], in[2]); }, inputs);
    expect_as_on_cpu([](const Tensors& in) { return rms_norm(in[0], in[1]); },
                     {inputs[0], inputs[1]});
  }
}

TEST_F(CudaKernels, CrossEntropyMatchesOnGpt2sVocabulary) {
  expect_as_on_cpu([](const Tensors& in) { return cross_entropy(in[0], in[1]); },
                   {3 * randn({3, 50'257}), tensor<int64_t>({50'256, ignore_index, 7})});
}

TEST_F(CudaKernels, AttentionMatchesAcrossBlocksOfQueriesWithGroupedHeadsAndDropout) {
  for (const bool causal : {true, false}) {
    expect_as_on_cpu(
        [&](const Tensors& in) {
          return attention(in[0], in[1], in[2], {.causal = causal, .dropout = 0.2});
        },
        {randn({1, 4, 261, 8}), randn({1, 2, 270, 8}), randn({1, 2, 270, 6})});
  }
}

TEST_F(CudaKernels, AttentionMatchesOnRowsThatAWholeBlockShares) {
  expect_as_on_cpu(
      [](const Tensors& in) { return attention(in[0], in[1], in[2], {.causal = true}); },
      {randn({2, 1, 3, 4}), randn({2, 1, 2100, 4}), randn({2, 1, 2100, 4})});
}

TEST_F(CudaKernels, ConvolutionMatchesWithStridesAndGroups) {
  expect_as_on_cpu(
      [](const Tensors& in) {
        return conv2d(in[0], in[1], {}, {.stride = 2, .padding = 1, .groups = 2});
      },
      {randn({2, 8, 9, 10}), randn({6, 4, 3, 3})});
}

TEST_F(CudaKernels, FourierTransformMatchesForEvenAndOddSizes) {
  for (const int64_t size : {16, 15}) {
    const auto transform = [&](const Tensors& in) { return stft(in[0], size); };
    const Tensors inputs{randn({2, 100})};
    const Tensors expected = results_on({}, DType::f64, transform, inputs);
    for (const DType dtype : {DType::f32, DType::f64}) {
      const Tensors actual = results_on(cuda(), dtype, transform, inputs);
      for (size_t i = 0; i < 2; ++i)
        EXPECT_TRUE(close(actual[i], expected[i], 0, dtype == DType::f32 ? 1e-4 : 1e-12));
    }
  }
}

}  // namespace
}  // namespace troupe::test
