#pragma once

#include <cstdint>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

enum class Reduce : uint8_t { mean, sum, none };

/// A class target that adds nothing to the loss, nor to the count that `Reduce::mean` divides by.
inline constexpr int64_t ignore_index = -100;

/// Classes are the last dimension: [..., classes] against integer targets [...]. A target that is
/// no class is a `ShapeError` from the kernel, as a bad index is. `label_smoothing`, from 0 to 1,
/// is the share of each target that is spread evenly over all the classes.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, Reduce reduce = Reduce::mean,
                     double label_smoothing = 0);
Tensor nll_loss(const Tensor& log_probabilities, const Tensor& targets,
                Reduce reduce = Reduce::mean);

/// Both operands have one shape. A `delta` that is not positive is an `InputError`.
Tensor mse_loss(const Tensor& x, const Tensor& target, Reduce reduce = Reduce::mean);
Tensor l1_loss(const Tensor& x, const Tensor& target, Reduce reduce = Reduce::mean);
Tensor huber_loss(const Tensor& x, const Tensor& target, Reduce reduce = Reduce::mean,
                  double delta = 1);
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        Reduce reduce = Reduce::mean);

}  // namespace troupe
