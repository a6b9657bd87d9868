#pragma once

#include "troupe/tensor/tensor.hpp"

namespace troupe {

Tensor softmax(const Tensor& x, int dim = -1);
Tensor log_softmax(const Tensor& x, int dim = -1);

/// Both normalize the last dimension. `weight` and `bias` have its size, or are undefined.
Tensor layer_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);
Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, double eps = 1e-6);

/// Divides the channels of [batch, channels, ...] into `groups`, and normalizes each group of each
/// sample. `weight` and `bias` are [channels], or undefined.
Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5);

/// Normalizes each channel of [batch, channels, ...] by its own mean and variance, as in training.
/// `weight` and `bias` are [channels], or undefined.
Tensor batch_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);
/// The same with given statistics, as in evaluation.
Tensor batch_norm_with(const Tensor& x, const Tensor& mean, const Tensor& variance,
                       const Tensor& weight = {}, const Tensor& bias = {}, double eps = 1e-5);

}  // namespace troupe
