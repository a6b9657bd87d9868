#include "troupe/tensor/lazy_rows.hpp"

#include "support/expect.hpp"
#include "support/files.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {
namespace {

TEST(LazyRows, ALargeTensorIsConvertedAndWrittenWithoutBeingReadWhole) {
  const Tensor whole = arange(2'200'000).view({2200, 1000}).to(DType::f32);
  int64_t most_rows = 0;
  const LazyTensor lazy = lazy_rows(whole.shape(), DType::f32, [&] {
    return [&](int64_t first, int64_t count) {
      most_rows = std::max(most_rows, count);
      return whole.narrow(0, first, count);
    };
  });
  const TempDir folder;
  write_safetensors(folder / "file", {{"x", converted(lazy, DType::bf16)}});
  EXPECT_EQ(most_rows, (4 << 20) / 4000);

  const LazyTensor stored = read_safetensors(folder / "file").at("x");
  EXPECT_TRUE(same_bits(stored.read(), whole.to(DType::bf16)));
  EXPECT_TRUE(same_bits(open_rows(stored)(2100, 3), whole.narrow(0, 2100, 3).to(DType::bf16)));
}

TEST(LazyRows, AReplacedReadIsHonouredAndCalledOncePerPass) {
  int reads = 0;
  LazyTensor lazy = converted(LazyTensor::of(zeros({3, 1 << 20})), DType::f64);
  lazy.read = [&] { return full({3, 1 << 20}, ++reads, DType::f64); };
  std::vector<double> firsts;
  for_each_piece(lazy, [&](const Tensor& piece) { firsts.push_back(piece[0][0].item()); });
  EXPECT_EQ(firsts, std::vector<double>(3, 1));
}

}  // namespace
}  // namespace troupe::test
