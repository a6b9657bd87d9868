#pragma once

#include <vector>

#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/graph.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {

inline Tensor noise(const Shape& shape) { return randn(shape, test_device()); }
inline Tensor weight(const Shape& shape) { return noise(shape).requires_grad_(); }

/// Replays `function` on each list of arguments, then calls it on them all from the same random
/// key, and expects the same bits. Returns the replays' results.
inline std::vector<Tensors> expect_replays_equal(const TensorFunction& function,
                                                 const std::vector<Tensors>& calls) {
  const auto results_of = [&](const TensorFunction& f) {
    const UseRandomKey key(11);
    std::vector<Tensors> results;
    results.reserve(calls.size() + 1);
    for (const Tensors& arguments : calls) results.push_back(f(arguments));
    results.push_back({rand({4})});  // Shows that both leave the thread's numbers in one state.
    return results;
  };
  std::vector<Tensors> replayed = results_of(compile(function));
  const std::vector<Tensors> eager = results_of(function);
  for (size_t call = 0; call < eager.size(); ++call) {
    EXPECT_EQ(replayed[call].size(), eager[call].size());
    for (size_t i = 0; i < eager[call].size(); ++i) {
      EXPECT_TRUE(same_bits(replayed[call].at(i), eager[call][i]))
          << "result " << i << " of call " << call;
    }
  }
  replayed.pop_back();
  return replayed;
}

}  // namespace troupe::test
