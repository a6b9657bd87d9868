// Random graphs over three workers, against the same graphs in one process.

#include <random>

#include "workers.hpp"

namespace troupe::test {
namespace {

using RandomGraphs = Workers;

enum class Venue : uint8_t { here, call, future, reference };

/// The leaf that the worker `rank` uses. Every process has all three, with the same values.
Tensor weight_of(int rank) {
  static const Tensors weights = [] {
    const UseRandomKey key(1);
    Tensors all(3);
    for (Tensor& weight : all) weight = randn({2, 2}, DType::f64).requires_grad_();
    return all;
  }();
  return weights[rank];
}

Tensor own_gradient() { return rpc::Context::current().gradient(weight_of(rpc::self().rank)); }

/// Computes further values from `inputs`, as `seed` decides, and returns a few of them. Some steps
/// are programs of their own, which run on any worker if `spreads`.
Tensors random_program(uint32_t seed, int depth, int rank, bool spreads, const Tensors& inputs) {
  std::mt19937 random(seed);
  const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
  Tensors values = inputs;
  values.push_back(weight_of(rank));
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
          [out = random_program(inner, depth - 1, venue == Venue::here ? rank : worker, spreads,
                                x)] { return out; });
    } else if (venue == Venue::call) {
      outstanding.emplace_back([out = rpc::call<random_program>(worker, inner, depth - 1, worker,
                                                                true, x)] { return out; });
    } else if (venue == Venue::future) {
      outstanding.emplace_back(
          [out = rpc::call_async<random_program>(worker, inner, depth - 1, worker, true, x)] {
            return out.wait();
          });
    } else {
      outstanding.emplace_back(
          [out = rpc::remote<random_program>(worker, inner, depth - 1, worker, true, x)] {
            return out.fetch();
          });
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

const AtStart register_graphs([] {
  rpc::register_function<random_program>("random_program");
  rpc::register_function<own_gradient>("own_gradient");
});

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
      return sum(stack(random_program(seed, 3, 0, spreads, leaves)) * leaves[0]);
    };

    const rpc::ContextScope context;
    context.backward({loss(true)});
    crossed += context.sends().empty() ? 0 : 1;
    const Tensors all{weight_of(0), weight_of(1), weight_of(2), leaves[0], leaves[1], leaves[2]};
    for (int i = 0; const Tensor& expected : autograd::grad(loss(false), all)) {
      const Tensor actual = i < 3 ? rpc::call<own_gradient>(i) : context.gradient(all[i]);
      ++i;
      ASSERT_EQ(actual.defined(), expected.defined());
      ASSERT_TRUE(!expected.defined() || close(actual, expected, 1e-10, 1e-12));
    }
  }
  EXPECT_GT(crossed, 150);
  EXPECT_TRUE(all_is_released());
}

}  // namespace
}  // namespace troupe::test
