#include "troupe/tensor/paged_attention.hpp"

#include "cpu/targets.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

class DevicePagedAttention : public testing::Test {
 protected:
  static constexpr int64_t length = 75;

  /// The sequence in pieces that end at `ends`, each after a token of a neighbour.
  Tensor in_pieces(const std::vector<int64_t>& ends, const std::vector<int64_t>& pages,
                   int64_t window, Device device = {}) const {
    const auto unwritten = [&] { return full({2, 5 * page_tokens, 16}, NAN, device); };
    const PagedCache cache{unwritten(), unwritten()};
    Tensors results;
    for (int64_t begin = 0; const int64_t end : ends) {
      const auto rows = [&](const Tensor& x) {
        return cat({x.slice(0, -1), x.slice(0, begin, end)}).to(device);
      };
      const std::vector<PagedSequence> sequences{{std::ssize(results), 1, {1}},
                                                 {begin, end - begin, pages}};
      results.push_back(
          paged_attention(rows(query), rows(key), rows(value), cache, sequences, {.window = window})
              .slice(0, 1));
      begin = end;
    }
    return cat(results).to(Device{});
  }

  Tensor query = randn({length, 6, 16}), key = randn({length, 2, 16}),
         value = randn({length, 2, 16});
};

TEST_F(DevicePagedAttention, IsCausalAttentionOverTheWholeSequence) {
  const auto heads = [](const Tensor& x) { return x.transpose(0, 1).unsqueeze(0); };
  for (const int64_t window : {0, 5, 40}) {
    const Tensor whole =
        attention(heads(query), heads(key), heads(value), {.causal = true, .window = window});
    EXPECT_TRUE(close(heads(in_pieces({40, 41, length}, {4, 0, 2}, window, test_device())), whole,
                      1e-4, 1e-5))
        << window;
  }
}

TEST_F(DevicePagedAttention, BitsOnTheCpuDependOnNeitherPiecesNorPages) {
  for (const int64_t window : {0, 40}) {
    const Tensor at_once = in_pieces({length}, {0, 2, 3}, window);
    on_each_instruction_set([&] {
      EXPECT_TRUE(
          same_bits(in_pieces({1, 31, 32, 33, 70, 74, length}, {4, 0, 2}, window), at_once));
    });
  }
}

TEST_F(DevicePagedAttention, RefusesPagesThatAreMissingOrTooFew) {
  EXPECT_ERROR(in_pieces({length}, {0, 2, 5}, 0), ShapeError, "in a cache of 5");
  EXPECT_ERROR(in_pieces({length}, {0, 2}, 0), ShapeError, "do not fit 2 pages");
}

}  // namespace
}  // namespace troupe::test
