#pragma once

// The usual layers, with PyTorch's parameter names, shapes and initial distributions. Each
// throws what its operation in `ops.hpp` does.

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "troupe/tensor/module.hpp"
#include "troupe/tensor/multihead_attention.hpp"
#include "troupe/tensor/normalization.hpp"
#include "troupe/tensor/rnn.hpp"
#include "troupe/tensor/spatial.hpp"

namespace troupe::nn {

class Linear : public Layer {
 public:
  Linear(int64_t in, int64_t out, bool with_bias = true);
  Tensor forward(const Tensor& x) override;

  Tensor weight;  ///< [out, in]
  Tensor bias;
};

/// `optim::Muon` leaves its weight to AdamW.
class Embedding : public Layer {
 public:
  Embedding(int64_t rows, int64_t width, Init init = init::normal(1));
  Tensor forward(const Tensor& ids) override;

  Tensor weight;
};

class LayerNorm : public Layer {
 public:
  explicit LayerNorm(int64_t width, double eps = 1e-5, NormUse use = NormUse::any);
  Tensor forward(const Tensor& x) override;

  Tensor weight;
  Tensor bias;

 private:
  double eps_;
  NormUse use_;
};

class RmsNorm : public Layer {
 public:
  explicit RmsNorm(int64_t width, double eps = 1e-6, NormUse use = NormUse::any);
  Tensor forward(const Tensor& x) override;

  Tensor weight;

 private:
  double eps_;
  NormUse use_;
};

class GroupNorm : public Layer {
 public:
  GroupNorm(int64_t groups, int64_t channels, double eps = 1e-5, bool affine = true);
  Tensor forward(const Tensor& x) override;

  Tensor weight;
  Tensor bias;

 private:
  int64_t groups_;
  double eps_;
};

/// For [batch, channels, ...] of any rank. In training it normalizes by the statistics of what it
/// is given, which in a pipeline is one microbatch. The running statistics change once per step all
/// the same, as they would for the whole batch.
class BatchNorm : public Layer {
 public:
  explicit BatchNorm(int64_t channels, double eps = 1e-5, double momentum = 0.1);
  Tensor forward(const Tensor& x) override;

  Tensor weight;
  Tensor bias;
  Tensor running_mean;
  Tensor running_var;
  Tensor num_batches_tracked;

 protected:
  void update_buffers(const Tensors& reports) override;

 private:
  double eps_;
  double momentum_;
};

/// Use the four aliases below, as in `Conv2d(3, 16, 5, {.padding = 2})`.
template <int Axes, bool Transposed>
class Conv : public Layer {
 public:
  Conv(int64_t in, int64_t out, const Extent& size, const ConvOptions& options = {},
       bool with_bias = true);
  Tensor forward(const Tensor& x) override;

  Tensor weight;  ///< [out, in / groups, size...], or [in, out / groups, size...] if transposed.
  Tensor bias;

 private:
  ConvOptions options_;
};

using Conv1d = Conv<1, false>;
using Conv2d = Conv<2, false>;
using ConvTranspose1d = Conv<1, true>;
using ConvTranspose2d = Conv<2, true>;

/// Use the four aliases below, as in `MaxPool2d(3, {.stride = 2})`.
template <Tensor (*Function)(const Tensor&, const Extent&, const PoolOptions&)>
class Pool : public Layer {
 public:
  explicit Pool(const Extent& size, const PoolOptions& options = {})
      : size_(size), options_(options) {}
  Tensor forward(const Tensor& x) override { return Function(x, size_, options_); }

 private:
  Extent size_;
  PoolOptions options_;
};

using MaxPool1d = Pool<max_pool1d>;
using MaxPool2d = Pool<max_pool2d>;
using AvgPool1d = Pool<avg_pool1d>;
using AvgPool2d = Pool<avg_pool2d>;

/// Use the four aliases below, as in `AdaptiveAvgPool2d(1)`.
template <Tensor (*Function)(const Tensor&, const Extent&)>
class AdaptivePool : public Layer {
 public:
  explicit AdaptivePool(const Extent& size) : size_(size) {}
  Tensor forward(const Tensor& x) override { return Function(x, size_); }

 private:
  Extent size_;
};

using AdaptiveAvgPool1d = AdaptivePool<adaptive_avg_pool1d>;
using AdaptiveAvgPool2d = AdaptivePool<adaptive_avg_pool2d>;
using AdaptiveMaxPool1d = AdaptivePool<adaptive_max_pool1d>;
using AdaptiveMaxPool2d = AdaptivePool<adaptive_max_pool2d>;

/// Multiplies the height and the width by `scale`.
class Upsample : public Layer {
 public:
  explicit Upsample(const Extent& scale, Interpolation mode = Interpolation::nearest)
      : scale_(scale), mode_(mode) {}
  Tensor forward(const Tensor& x) override;

 private:
  Extent scale_;
  Interpolation mode_;
};

class Dropout : public Layer {
 public:
  explicit Dropout(double p) : p_(p) {}
  Tensor forward(const Tensor& x) override;

 private:
  double p_;
};

/// A function without parameters as a layer: `Apply(relu)`.
class Apply : public Layer {
 public:
  explicit Apply(std::function<Tensor(const Tensor&)> function) : function_(std::move(function)) {}
  Tensor forward(const Tensor& x) override { return function_(x); }

 private:
  std::function<Tensor(const Tensor&)> function_;
};

/// Layers in a row, named "0", "1" and so on.
class Sequential : public Layer {
 public:
  template <class L, class... Args>
  L& add(Args&&... args) {
    L& layer = add_module<L>(std::to_string(layers_.size()), std::forward<Args>(args)...);
    layers_.push_back(&layer);
    return layer;
  }
  Tensor forward(const Tensor& x) override;

 private:
  std::vector<Layer*> layers_;
};

}  // namespace troupe::nn
