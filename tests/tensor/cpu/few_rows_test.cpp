#include "cpu/targets.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/quantize.hpp"

namespace troupe::test {
namespace {

// Generating relies on this, for a text to be the same alone and in a crowd.
TEST(FewRows, HaveTheBitsThatTheyHaveAmongMany) {
  manual_seed(1);
  const Tensor x = randn({20, 288});
  const Tensor bias = randn({70});
  for (const DType type : {DType::f32, DType::f16, DType::bf16, DType::q8, DType::q4}) {
    const Tensor values = randn({70, 288});
    values.slice(0, 3, 6) *=
        1e-4;  // Their scales, and some of their numbers in f16, are subnormal.
    const Tensor weight = frozen_copy(values, type);
    const Tensor wide = weight_as(weight, DType::f32).transpose().clone();
    const Tensor expected = affine(x, wide, bias);
    on_each_instruction_set([&] {
      for (const int64_t rows : {1, 2, 4, 5, 9, 12, 16, 20}) {
        EXPECT_TRUE(
            same_bits(linear(x.slice(0, 0, rows), weight, bias), expected.slice(0, 0, rows)))
            << to_string(type) << ", " << rows << " rows";
      }
    });
  }
}

}  // namespace
}  // namespace troupe::test
