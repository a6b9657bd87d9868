// Random graphs over three workers, against the same graphs in one process.

#include <random>

#include "workers.hpp"

namespace troupe::test {
namespace {

using RandomGraphs = Workers;

enum class Venue : uint8_t { here, call, future, reference };

/// Computes further values from `inputs`, as `seed` decides, and returns a few of them. Some steps
/// are programs of their own, which run on any worker if `spreads`.
Tensors random_program(uint32_t seed, int depth, bool spreads, const Tensors& inputs) {
  std::mt19937 random(seed);
  const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
  Tensors values = inputs;
  const auto pick = [&](int count) {
    Tensors picked;
    for (int i = 0; i < count; ++i) picked.push_back(values[below(values.size())]);
    return picked;
  };

  std::vector<std::function<Tensors()>> outstanding;
  for (int steps = 2 + below(6); steps > 0; --steps) {
    const Tensors x = pick(3);
    const int kind = below(depth > 0 ? 9 : 5);
    if (kind < 5) {
      const Tensors choices{x[0] + x[1], tanh(x[0] * x[1]), sin(matmul(x[0], x[1])),
                            x[0].transpose(), x[0].detach()};
      values.push_back(choices[kind]);
      continue;
    }
    const auto inner = static_cast<uint32_t>(random());
    const int worker = below(3);
    const auto venue = static_cast<Venue>(below(4));
    if (!spreads || venue == Venue::here) {
      outstanding.emplace_back(
          [out = random_program(inner, depth - 1, spreads, x)] { return out; });
    } else if (venue == Venue::call) {
      outstanding.emplace_back(
          [out = rpc::call<random_program>(worker, inner, depth - 1, true, x)] { return out; });
    } else if (venue == Venue::future) {
      outstanding.emplace_back([out = rpc::call_async<random_program>(
                                    worker, inner, depth - 1, true, x)] { return out.wait(); });
    } else {
      outstanding.emplace_back([out = rpc::remote<random_program>(worker, inner, depth - 1, true,
                                                                  x)] { return out.fetch(); });
    }
    // A result may be collected later or never, so some calls are still running during backward.
    while (!outstanding.empty() && below(4) != 0) {
      std::ranges::copy(outstanding.back()(), std::back_inserter(values));
      outstanding.pop_back();
    }
  }
  Tensors outputs = pick(below(3));
  outputs.push_back(values.back());
  return outputs;
}

const AtStart register_graphs([] { rpc::register_function<random_program>("random_program"); });

TEST_F(RandomGraphs, GiveLocalAutogradsGradients) {
  const char* chosen = std::getenv("TROUPE_TEST_SEED");
  const uint32_t first = chosen == nullptr ? 0 : 1000 * std::stoul(chosen);
  int crossed = 0;
  for (uint32_t seed = first; seed < first + 300; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    manual_seed(seed);
    Tensors leaves;
    for (int i = 0; i < 3; ++i) leaves.push_back(randn({2, 2}, DType::f64).requires_grad_());
    const auto loss = [&](bool spreads) {
      return sum(stack(random_program(seed, 3, spreads, leaves)) * leaves[0]);
    };

    const rpc::ContextScope context;
    context.backward({loss(true)});
    crossed += context.sends().empty() ? 0 : 1;
    for (int i = 0; const Tensor& expected : autograd::grad(loss(false), leaves)) {
      const Tensor actual = context.gradient(leaves[i++]);
      ASSERT_EQ(actual.defined(), expected.defined());
      ASSERT_TRUE(!expected.defined() || close(actual, expected, 1e-10, 1e-12));
    }
  }
  EXPECT_GT(crossed, 150);
  EXPECT_TRUE(all_is_released());
}

}  // namespace
}  // namespace troupe::test
