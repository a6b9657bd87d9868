#pragma once

#include "troupe/tensor/tensor.hpp"

namespace troupe {

Tensor softmax(const Tensor& x, int dim = -1);
Tensor log_softmax(const Tensor& x, int dim = -1);

/// What reads a norm's result. If only matrix products do, a GPU under `Precision::bf16` writes it
/// in bf16, as they would round it anyway.
enum class NormUse : uint8_t { any, products };

/// Both normalize the last dimension. `weight` and `bias` have its size, or are undefined.
Tensor layer_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5, NormUse use = NormUse::any);
Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, double eps = 1e-6,
                NormUse use = NormUse::any);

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
