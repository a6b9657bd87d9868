// What the bits of the CPU's kernels may depend on: their inputs' values, and nothing else.

#include <cmath>

#include "cpu/backend.hpp"
#include "cpu/digests.hpp"
#include "cpu/targets.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

class SameBits : public testing::Test {
 protected:
  void SetUp() override { manual_seed(1); }
  void TearDown() override { set_thread_budget(budget_); }

 private:
  int budget_ = thread_budget();
};

TEST_F(SameBits, EveryInstructionSetGivesTheRecordedDigests) {
  set_thread_budget(1);
  on_each_instruction_set([] {
    for (const digests::Workload& work : digests::workloads) {
      EXPECT_EQ(work.digest(), work.expected) << work.name;
    }
  });
}

TEST_F(SameBits, EveryThreadCountGivesTheRecordedDigests) {
  for (const int threads : {2, 3, 8}) {
    set_thread_budget(threads);
    for (const digests::Workload& work : digests::workloads) {
      EXPECT_EQ(work.digest(), work.expected) << work.name << " on " << threads << " threads";
    }
  }
}

TEST_F(SameBits, ProductAddsItsTermsInTheStatedOrder) {
  constexpr int64_t terms = 600;
  const Tensor a = randn({3, terms});
  const Tensor b = randn({19, terms});
  const Tensor expected = zeros({3, 19});
  for (int64_t n = 0; n < expected.numel(); ++n) {
    for (int64_t first = 0; first < terms; first += 256) {
      float run = 0;
      for (int64_t k = first; k < std::min(first + 256, terms); ++k) {
        run =
            std::fma(a.data<float>()[n / 19 * terms + k], b.data<float>()[n % 19 * terms + k], run);
      }
      expected.data<float>()[n] += run;
    }
  }
  on_each_instruction_set([&] {
    for (const Tensor& weight : {b, b.transpose().clone().transpose()}) {
      EXPECT_TRUE(same_bits(linear(a, weight), expected));
      EXPECT_TRUE(same_bits(linear(a[1], weight), expected[1])) << "a row alone";
    }
  });
}

// Where the processor has instructions for bf16, this compares them with the f32 loops.
TEST_F(SameBits, Bf16ProductIsThatOfItsFactorsInF32) {
  const auto both_layouts = [](int64_t rows, int64_t columns) {
    return Tensors{randn({rows, columns}).to(DType::bf16),
                   randn({columns, rows}).to(DType::bf16).transpose()};
  };
  for (const int64_t terms : {1, 2, 33, 257, 700}) {
    for (const Tensor& a : both_layouts(terms == 33 ? 401 : 19, terms)) {
      for (const Tensor& b : both_layouts(terms, 149)) {
        const Tensor product = empty({a.size(0), b.size(1)});
        cpu::matmul(product, a, b, false);
        EXPECT_TRUE(same_bits(product, matmul(a.to(DType::f32), b.to(DType::f32)))) << terms;
      }
    }
  }
}

TEST_F(SameBits, OnlyBf16ProductsTakeSubnormalNumbersForZeros) {
  const auto product = [](double x, double y, DType dtype) {
    return matmul(full({16, 2}, x, dtype), full({2, 16}, y, dtype))[0][0].item<float>();
  };
  on_each_instruction_set([&] {
    EXPECT_EQ(product(0x1p-130, 0x1p100, DType::bf16), 0);
    EXPECT_EQ(product(0x1p-65, 0x1p-65, DType::bf16), 0);
    EXPECT_EQ(product(0x1p-65, 0x1p-65, DType::f32), 0x1p-129F);
  });
}

// In f64 this sum lies halfway between two floats, and a second rounding would go the wrong way.
TEST_F(SameBits, ProductAndSumRoundOnceEvenWithoutAnInstructionForIt) {
  const Tensor a = tensor({1 + 0x1p-23F, 1 + 0x1p-23F});
  const Tensor b = tensor({1.F, 0x1p-24F - 0x1p-47F});
  on_each_instruction_set([&] { EXPECT_EQ(matmul(a, b).item<float>(), 1 + 0x1p-23F); });
}

/// The f32 that a stored weight stands for, by the definitions in quantize.hpp.
Tensor values_of(const Tensor& weight) {
  if (!is_quantized(weight.dtype())) return weight.to(DType::f64).to(DType::f32);
  const Tensor values = empty({weight.size(0), weight.size(1) * quantization_block});
  for (int64_t n = 0; n < values.numel(); ++n) {
    const auto [block, i] = std::div(n, quantization_block);
    const auto* bytes = weight.raw_data() + block * size_of(weight.dtype());
    const auto* q8 = reinterpret_cast<const Q8Block*>(bytes);
    const auto* q4 = reinterpret_cast<const Q4Block*>(bytes);
    values.data<float>()[n] =
        weight.dtype() == DType::q8
            ? static_cast<float>(q8->scale) * static_cast<float>(q8->levels[i])
            : static_cast<float>(q4->scale) *
                  static_cast<float>(
                      q4_levels[i < 16 ? q4->codes[i] % 16 : q4->codes[i - 16] / 16]);
  }
  return values;
}

TEST_F(SameBits, StoredWeightGivesWhatItsWidenedCopyGives) {
  const auto both_ways = [](decltype(&linear) multiply, const Tensor& input, const Tensor& weight) {
    const UseRandomKey key(2);
    const Tensor x = input.detach().requires_grad_();
    const Tensor y = multiply(x, weight, {});
    y.backward(randn(y.shape()));
    return cat({y.detach().to(DType::f32).flatten(), x.grad().flatten()});
  };
  for (const DType dtype : {DType::bf16, DType::f16, DType::q8, DType::q4}) {
    const Tensor weight = digests::stored_weight(268, 96, dtype);
    const Tensor wide = values_of(weight);
    for (const int64_t rows : {1, 7}) {
      SCOPED_TRACE(fmt::format("{} rows by {}", rows, dtype));
      const Tensor x = randn({rows, 268});
      on_each_instruction_set([&] {
        EXPECT_TRUE(same_bits(both_ways(affine, x, weight), both_ways(affine, x, wide)));
        const Tensor short_x = x.slice(1, 0, 96);
        EXPECT_TRUE(
            same_bits(both_ways(linear, short_x, weight), both_ways(linear, short_x, wide)));
      });
    }
  }
}

TEST_F(SameBits, VectorsRoundToBf16AsOneNumberDoes) {
  const Tensor edges = tensor(
      {0x1.01p0F, 0x1.03p0F, 0x1.010002p0F, 0x1.FFFFFEp127F, -INFINITY, NAN, 0x1p-149F, -0.F});
  const Tensor x = cat({edges, randn({99})});
  on_each_instruction_set([&] {
    const Tensor rounded = x.to(DType::bf16);
    for (int64_t i = 0; i < x.numel(); ++i) {
      EXPECT_EQ(rounded.data<BFloat16>()[i].bits, BFloat16(x.data<float>()[i]).bits) << i;
    }
  });
}

}  // namespace
}  // namespace troupe::test
