// Random choices among positions. They are made on the tensor's device, and nothing here waits.

#include <bit>

#include "core/layout.hpp"
#include "ops/operand_types.hpp"
#include "ops/random_state.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

/// `weights` in f64, as a share of each row's largest. The checks run where the weights are.
Tensor checked_weights(const Tensor& weights, int64_t least_positive) {
  const Tensor wide = as_rows(weights.detach()).to(DType::f64);
  const Tensor is_sound = all(logical_and(isfinite(wide), wide >= 0), 1);
  Backend& kernels = backend(wide.device());
  kernels.refuse_any(logical_not(is_sound),
                     "multinomial: row {} has a weight that is negative, infinite or NaN; pass "
                     "probabilities, such as a softmax of the logits");
  kernels.refuse_any(logical_and(is_sound, sum(wide > 0, 1) < least_positive),
                     least_positive == 1
                         ? "multinomial: all weights of row {} are 0; make at least one positive"
                         : "multinomial: row {} has fewer positive weights than there are samples "
                           "to draw; draw fewer, or draw with replacement");
  return wide / max(wide, 1, true);
}

/// Throws darts at the running sums of the weights. The sums are integers, which add up exactly in
/// any order, so no dart can fall on a weight of 0.
Tensor draw_with_replacement(const Tensor& weights, int64_t samples) {
  const int64_t choices = weights.size(1);
  const Tensor ends = cumsum((weights * (0x1p52 / sum(weights, 1, true))).to(DType::i64), 1);
  const Tensor uniform = fine_uniform({weights.size(0), samples}, weights.device());
  const Tensor darts = (uniform * ends.narrow(1, choices - 1, 1)).to(DType::i64);

  // A binary search counts the ends that each dart has passed, a bit at a time.
  Tensor passed = zeros_like(darts);
  for (auto bit = std::bit_floor(static_cast<uint64_t>(choices - 1)); bit > 0; bit /= 2) {
    const Tensor further = minimum(passed + bit, choices - 1);
    passed = where(gather(ends, 1, further - 1) <= darts, further, passed);
  }
  return passed;
}

/// A race in which each choice arrives after an exponential time, with its weight as the rate. The
/// order of arrival is that of draws without replacement.
Tensor draw_without_replacement(const Tensor& weights, int64_t samples) {
  const Tensor uniform = fine_uniform(weights.shape(), weights.device()) + 0x1p-49;  // Never 0.
  return topk(log(weights) - log(-log(uniform)), samples).indices;
}

}  // namespace

Tensor multinomial(const Tensor& weights, int64_t samples, bool replacement) {
  expect_floating("multinomial", weights);
  if ((weights.rank() != 1 && weights.rank() != 2) || weights.size(-1) == 0) {
    throw ShapeError(
        "multinomial: the weights are {}; give (choices) or (rows, choices), with at least one "
        "choice",
        weights.shape());
  }
  if (samples < 1)
    throw InputError("multinomial: cannot draw {} samples; draw at least 1", samples);
  if (!replacement && samples > weights.size(-1)) {
    throw InputError(
        "multinomial: cannot draw {} different samples from {} choices; draw fewer, or draw with "
        "replacement",
        samples, weights.size(-1));
  }
  const Tensor drawn = replacement || samples == 1
                           ? draw_with_replacement(checked_weights(weights, 1), samples)
                           : draw_without_replacement(checked_weights(weights, samples), samples);
  return weights.rank() == 1 ? drawn[0] : drawn;
}

Tensor randperm(int64_t n, Device device) {
  if (n < 0) throw InputError("randperm: n is {}; use 0 or more", n);
  return argsort(fine_uniform({n}, device));
}

}  // namespace troupe
