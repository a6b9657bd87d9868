#include "support/expect.hpp"

#include <cmath>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

namespace troupe::test {
namespace {

testing::AssertionResult failure(const std::string& message) {
  return testing::AssertionFailure() << message;
}

testing::AssertionResult same_shape(const Tensor& actual, const Tensor& expected) {
  if (actual.defined() && expected.defined() && actual.shape() == expected.shape()) {
    return testing::AssertionSuccess();
  }
  return failure(fmt::format("got {}, but expected {}", actual, expected));
}

/// Asks `matches` about each row-major position, and describes the first that it refuses.
testing::AssertionResult each_matches(const Tensor& actual, const Tensor& expected,
                                      const std::function<bool(int64_t)>& matches) {
  const int64_t count = actual.numel();
  int64_t wrong = 0;
  int64_t first = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (!matches(i) && wrong++ == 0) first = i;
  }
  if (wrong == 0) return testing::AssertionSuccess();
  return failure(fmt::format("{} of the {} elements of {} differ; number {} is {}, not {}", wrong,
                             count, actual.shape(), first, actual.flatten()[first].item(),
                             expected.flatten()[first].item()));
}

}  // namespace

testing::AssertionResult same_bits(const Tensor& actual, const Tensor& expected) {
  if (auto result = same_shape(actual, expected); !result) return result;
  if (actual.dtype() != expected.dtype()) {
    return failure(fmt::format("got {}, but expected {}", actual, expected));
  }
  const Tensor a = actual.to_host(actual.dtype());
  const Tensor b = expected.to_host(expected.dtype());
  const int64_t size = size_of(a.dtype());
  return each_matches(a, b, [size, x = a.raw_data(), y = b.raw_data()](int64_t i) {
    return std::memcmp(x + i * size, y + i * size, size) == 0;
  });
}

testing::AssertionResult close(const Tensor& actual, const Tensor& expected, double rtol,
                               double atol) {
  if (auto result = same_shape(actual, expected); !result) return result;
  const std::vector a = actual.to_vector<double>();
  const std::vector b = expected.to_vector<double>();
  return each_matches(actual, expected, [&](int64_t i) {
    if (std::isinf(b[i])) return a[i] == b[i];
    return std::abs(a[i] - b[i]) <= atol + rtol * std::abs(b[i]);
  });
}

testing::AssertionResult current_error_says(std::string_view text) {
  const std::string message = current_error();
  if (message.find(text) != std::string::npos) return testing::AssertionSuccess();
  return failure("its message is: " + message);
}

}  // namespace troupe::test
